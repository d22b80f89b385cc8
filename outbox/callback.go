package outbox

import (
	"context"
	"fmt"
	"runtime/debug"
)

// report passes err to OnError.
func (d *dispatcher) report(ctx context.Context, err error) {
	err = fmt.Errorf("outbox: %s: %w", d.table, err)
	d.reporting.Lock()
	defer d.reporting.Unlock()
	if d.onError != nil {
		d.callBack(ctx, func() { d.onError(err) })
	} else {
		d.callBack(ctx, func() { d.db.Logger.Error(ctx, "%v", err) })
	}
}

// callBack runs the user's fn. If fn panics, the relay stops as it does when its context ends, and
// Run passes the panic on.
func (d *dispatcher) callBack(ctx context.Context, fn func()) {
	done := make(chan *panicked, 1)
	go catch(fn, func(p *panicked) { done <- p })
	if p := <-done; p != nil {
		d.fatal.CompareAndSwap(nil, p)
		d.stop()
		// The log keeps the stack, which the second panic loses. The logger may be what panicked.
		go catch(func() { d.db.Logger.Error(ctx, "outbox: %s: the relay stops: %v", d.table, p) }, func(p *panicked) { done <- p })
		<-done
	}
}

// panicked is how a function of the user's ended without returning.
type panicked struct {
	value any
	stack []byte
}

func (p *panicked) Error() string { return fmt.Sprintf("panic: %v\n%s", p.value, p.stack) }

// catch calls fn, and then done with nil if fn returned. It needs a goroutine of its own.
func catch(fn func(), done func(*panicked)) {
	returned := false
	defer func() {
		if returned {
			done(nil)
		} else if value := recover(); value != nil {
			done(&panicked{value, debug.Stack()})
		} else {
			done(&panicked{"runtime.Goexit was called", debug.Stack()})
		}
	}()
	fn()
	returned = true
}
