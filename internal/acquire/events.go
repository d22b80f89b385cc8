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
	e.Locks = a.Locks
	a.EmitFor(e)
}

// EmitFor sends the observers an event about its own Locks.
func (a *Attempt) EmitFor(e Event) {
	e.Owner = a.Owner
	emit(a.Ctx, a.Observers, e)
}

func emit(ctx context.Context, observers []Observer, e Event) {
	for _, o := range observers {
		o.Observe(ctx, e)
	}
}

// ErrPanicked stands for the result of code that did not return.
var ErrPanicked = errors.New("applock: the request panicked")

// Observed runs try, which takes the attempt's locks or fails, between the events that report it.
func (a *Attempt) Observed(try func() (engine.Answer, error)) (result Result, err error) {
	if len(a.Locks) == 0 && a.Ctx.Err() == nil {
		_, err := try()
		return Result{}, err
	}
	err = ErrPanicked
	a.Emit(Event{Kind: EventWait})
	defer func() {
		e := Event{Kind: EventResult, AfterWait: result.Waited, Waited: a.Spent(), Err: err}
		if err != nil && a.repeats != nil && a.Ctx.Err() == nil && a.repeats(result, err) {
			e.Attempt = a.number
		}
		a.Emit(e)
	}()
	var answer engine.Answer
	refused := a.refuseUnsent()
	if refused == nil {
		answer, refused = try()
	}
	if refused != nil {
		return Result{Busy: errors.Is(refused, lock.ErrTimeout) && !errors.Is(refused, ErrNoConnection) && !errors.Is(refused, ErrNoAnswer)}, refused
	}
	return Result{Taken: a.Taken(answer), Waited: answer.Code == engine.GrantedAfterWait}, nil
}

// refuseUnsent returns why the request should not even be queued, if so.
func (a *Attempt) refuseUnsent() error {
	if lock.Canceled(a.Ctx) != nil {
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
