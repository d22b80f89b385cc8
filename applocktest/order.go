package applocktest

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// FailOnOrder returns an option that fails the test at each [applock.EventOrder], once for each line of
// code. Pass it to [applock.New]. With [applock.ReportOnly], one worker is enough to find a transaction
// that could deadlock under model locks; the failure has both lines of code and the remedy.
func FailOnOrder(tb testing.TB) applock.Option {
	o := &orderObserver{tb: tb, failed: map[string]bool{}}
	tb.Cleanup(func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.ended = true
	})
	return applock.Observe(o)
}

type orderObserver struct {
	tb testing.TB

	mu     sync.Mutex
	failed map[string]bool
	// ended is set once the test can no longer fail, as the plugin may outlive it.
	ended bool
}

func (o *orderObserver) Observe(_ context.Context, e applock.Event) {
	if e.Kind != applock.EventOrder {
		return
	}
	_, place := gormx.CurrentStack().Caller()
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ended || o.failed[place] {
		return
	}
	o.failed[place] = true
	if errors.As(e.Err, new(*lock.ForecastError)) {
		o.tb.Errorf("applocktest: %v", e.Err)
	} else {
		o.tb.Errorf("applocktest: %s: %v; %s", place, e.Err, lock.Remedy)
	}
}
