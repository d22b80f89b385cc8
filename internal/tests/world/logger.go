package world

import (
	"context"
	"regexp"
	"sync/atomic"
	"time"

	"gorm.io/gorm/logger"
)

// AfterStatement returns a logger that calls fn for each statement that matches pattern: after the
// database has answered, and before the sender knows.
func AfterStatement(pattern string, fn func()) logger.Interface {
	return afterStatement{logger.Discard, regexp.MustCompile(pattern), fn}
}

type afterStatement struct {
	logger.Interface
	pattern *regexp.Regexp
	fn      func()
}

func (l afterStatement) Trace(_ context.Context, _ time.Time, line func() (string, int64), _ error) {
	if sql, _ := line(); l.pattern.MatchString(sql) {
		l.fn()
	}
}

// PanicsOn is a logger that panics at the first statement that matches.
type PanicsOn struct {
	logger.Interface
	Statement *regexp.Regexp
	fired     atomic.Bool
}

// Trace implements logger.Interface.
func (l *PanicsOn) Trace(_ context.Context, _ time.Time, line func() (string, int64), _ error) {
	if sql, _ := line(); l.Statement.MatchString(sql) && !l.fired.Swap(true) {
		panic(ErrBoom)
	}
}
