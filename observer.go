package applock

import (
	"context"
	"errors"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Observer receives an [Event] for each step of a lock request. Register it with [Observe]. It must
// be quick and safe for concurrent use, and should ignore unknown kinds of event. It is called on
// the requesting goroutine, except that [EventEnd] may come on another.
//
// Locks may be held during the call. A call that fails before its request, as with a bad name or an
// ended context, sends no event.
type Observer interface {
	Observe(ctx context.Context, e Event)
}

// Claim is one name of a lock request, with the mode that was requested.
type Claim struct {
	Resource string
	Mode     Mode
}

// Event is what an [Observer] receives. Its Kind says which other fields are set.
type Event struct {
	Kind EventKind
	// Locks is the sorted request, if the event is about one. Do not change it, and
	// do not use the names as metric labels.
	Locks []Claim
	// Session is set for the events of a session lock.
	Session bool

	// Outcome and Waited say how a request ended and how long it took, in an EventResult.
	Outcome Outcome
	Waited  time.Duration
	// Err is why a request failed, is retried, can deadlock or would be refused.
	Err error
	// Attempt is the number of the failed attempt, in an EventRetry. An EventResult has it too if
	// the refused request will be tried again.
	Attempt int
	// Holder is the same for an EventHold and its EventEnd, and unique in the process.
	Holder uint64
	// Age is how long the locks were held, in an EventEnd.
	Age time.Duration
}

// EventKind says what an [Event] reports.
type EventKind string

const (
	// EventWait is the start of a request. An EventResult always follows.
	EventWait EventKind = "wait"
	// EventResult is the end of a request, with Outcome, Waited and Err.
	EventResult EventKind = "result"
	// EventRetry says that attempt number Attempt failed with Err, and another follows.
	EventRetry EventKind = "retry"
	// EventOrder is a request that can deadlock; Err says why. See [StrictOrder].
	EventOrder EventKind = "order"
	// EventHold is the first grant to a transaction or session lock, with Holder.
	EventHold EventKind = "hold"
	// EventEnd says that Holder has released its locks, Age after its EventHold. On MySQL, or with
	// [Connector], the end of a transaction that the caller began is seen at once. Otherwise it is
	// noticed by polling, up to a sixteenth of its age late.
	EventEnd EventKind = "end"
	// EventReport is a write under [ReportOnly]. Locks are the names that it would have taken, and
	// Err is why it would have been refused, or why the names could not be looked up.
	EventReport EventKind = "report"
)

// Outcome is how a lock request ended.
type Outcome string

// The outcomes of an [EventResult]. MySQL does not report whether a request waited at the server,
// so there such a request can be OutcomeGranted.
const (
	OutcomeGranted          Outcome = "granted"
	OutcomeGrantedAfterWait Outcome = "granted_after_wait"
	OutcomeTimeout          Outcome = "timeout"
	OutcomeCanceled         Outcome = "canceled"
	OutcomeDeadlock         Outcome = "deadlock"
	OutcomeError            Outcome = "error"
)

func outcomeOf(waited bool, err error) Outcome {
	switch {
	case err == nil && waited:
		return OutcomeGrantedAfterWait
	case err == nil:
		return OutcomeGranted
	case errors.Is(err, ErrTimeout):
		return OutcomeTimeout
	case errors.Is(err, ErrCanceled):
		return OutcomeCanceled
	case errors.Is(err, ErrDeadlock):
		return OutcomeDeadlock
	default:
		return OutcomeError
	}
}

// observer gives an Observer the public form of each event.
type observer struct{ public Observer }

func (o observer) Observe(ctx context.Context, e acquire.Event) {
	event := Event{Kind: EventKind(e.Kind), Locks: claimsOf(e.Locks), Session: e.Owner == engine.Session,
		Waited: e.Waited, Err: e.Err, Attempt: e.Attempt, Holder: e.Holder, Age: e.Age}
	if event.Kind == EventResult {
		event.Outcome = outcomeOf(e.AfterWait, e.Err)
	}
	o.public.Observe(ctx, event)
}

func claimsOf(locks []lock.Lock) []Claim {
	claims := make([]Claim, len(locks))
	for i, l := range locks {
		claims[i] = Claim{Resource: l.Name, Mode: Mode(l.Mode)}
	}
	return claims
}
