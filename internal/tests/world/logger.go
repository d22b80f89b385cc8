package world

import (
	"context"
	"regexp"
	"sync/atomic"
	"time"

	"gorm.io/gorm/logger"
)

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
