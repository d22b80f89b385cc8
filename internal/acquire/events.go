package acquire

import (
	"context"
	"errors"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Observer gets the events, which the root package documents.
type Observer interface {
	Observe(ctx context.Context, e Event)
}

// Event is one thing that happened.
type Event struct {
	Kind      string
	Locks     []lock.Lock
	Owner     engine.Owner
	AfterWait bool
	Waited    time.Duration
	Err       error
	Attempt   int
	Holder    uint64
	Age       time.Duration
}

// The kinds of event.
const (
	EventWait   = "wait"
	EventResult = "result"
	EventRetry  = "retry"
	EventOrder  = "order"
	EventHold   = "hold"
	EventEnd    = "end"
	EventReport = "report"
)

// Emit sends the observers an event about the attempt's locks.
func (a *Attempt) Emit(e Event) {
	e.Locks, e.Owner = a.Locks, a.Owner
	if e.Kind == EventHold && a.limit > 0 {
		e.Locks = a.Granted()
	}
	emit(a.Ctx, a.Observers, e)
}

func emit(ctx context.Context, observers []Observer, e Event) {
	for _, o := range observers {
		o.Observe(ctx, e)
	}
}

// ErrPanicked stands for the result of code that did not return.
var ErrPanicked = errors.New("applock: the request panicked")

// Observed runs try, which takes the attempt's locks, between the events that report it.
func (a *Attempt) Observed(try func() (waited bool, err error)) error {
	if len(a.Locks) == 0 && a.Ctx.Err() == nil {
		_, err := try()
		return err
	}
	waited, err := false, ErrPanicked
	a.Emit(Event{Kind: EventWait})
	defer func() { a.Emit(Event{Kind: EventResult, AfterWait: waited, Waited: a.Spent(), Err: err}) }()
	if refused := a.refuseUnsent(); refused != nil {
		err = refused
	} else {
		waited, err = try()
	}
	a.Busy = errors.Is(err, lock.ErrTimeout) && !errors.Is(err, ErrNoConnection) && !errors.Is(err, errNoAnswer)
	return err
}

// refuseUnsent returns why the request should not even be queued, if so.
func (a *Attempt) refuseUnsent() error {
	if a.Ctx.Err() != nil {
		return a.Refusal(StageQueue, engine.Answer{Code: engine.Canceled})
	}
	if err := a.checkContextHolders(); err != nil {
		return err
	}
	for _, intercept := range a.Intercepts {
		if err := intercept(a.Ctx, a.Locks); err != nil {
			return a.Describe(StageServer, err)
		}
	}
	return nil
}
