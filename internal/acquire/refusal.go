package acquire

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Stage is where a request was waiting when it failed.
type Stage string

// The stages.
const (
	StageQueue  Stage = "queue"
	StagePool   Stage = "pool"
	StageServer Stage = "server"
)

// Refusal describes a lock that was not granted.
type Refusal struct {
	Lock   lock.Lock
	Code   engine.Code
	Waited time.Duration
	Stage  Stage
	Err    error
}

// Refusal is the error for an answer that is no grant.
func (a *Attempt) Refusal(stage Stage, answer engine.Answer) error {
	code, err, canceled := answer.Code, answer.Cause, lock.Canceled(a.Ctx)
	if errors.Is(err, ErrNoConnection) {
		stage = StagePool
	}
	switch {
	case code == 0:
		code, err = engine.Invalid, engine.ErrNoCode
	case code == engine.Deadlock:
		err = lock.Wrap(lock.ErrDeadlock, err)
	case canceled != nil:
		code, err = engine.Canceled, canceled
	case code == engine.TimedOut && stage == StageServer && a.endedByDeadline():
		code, err = engine.Canceled, lock.Wrap(lock.ErrCanceled, context.DeadlineExceeded)
	case code == engine.TimedOut:
		err = lock.Wrap(lock.ErrTimeout, err)
	case code == engine.Canceled:
		err = lock.Wrap(lock.ErrCanceled, err)
	case !errors.Is(err, lock.ErrStaleSnapshot) && !errors.Is(err, lock.ErrUnsupported):
		err = lock.Wrap(lock.ErrInvalid, err)
	}
	if !a.Try && answer.At < len(a.Locks) && (code == engine.TimedOut || errors.Is(err, context.DeadlineExceeded)) {
		err = a.withBlocker(a.Locks[answer.At], err)
	}
	return a.describe(stage, answer.At, code, err)
}

// These are the causes of timeouts that say nothing about the name.
var (
	ErrNoConnection = errors.New("no connection was available")
	ErrNoAnswer     = errors.New("the server did not answer")
)

// Failure is the error for a step, run under ctx, that got no answer.
func (a *Attempt) Failure(ctx context.Context, stage Stage, err error) error {
	switch {
	case lock.Canceled(ctx) == nil:
		return a.Describe(stage, fmt.Errorf("applock: lock request failed: %w", err))
	case stage == StagePool:
		return a.Refusal(stage, engine.Answer{Code: engine.TimedOut, Cause: ErrNoConnection})
	default:
		return a.Refusal(stage, engine.Answer{Code: engine.TimedOut, Cause: ErrNoAnswer})
	}
}

// Describe is the error for a request that failed with err.
func (a *Attempt) Describe(stage Stage, err error) error {
	code := engine.Invalid
	switch {
	case errors.Is(err, lock.ErrTimeout):
		code = engine.TimedOut
	case errors.Is(err, lock.ErrCanceled):
		code = engine.Canceled
	case errors.Is(err, lock.ErrDeadlock):
		code = engine.Deadlock
	}
	return a.describe(stage, 0, code, err)
}

func (a *Attempt) describe(stage Stage, at int, code engine.Code, err error) error {
	r := Refusal{Code: code, Waited: a.Spent(), Stage: stage, Err: err}
	if at < len(a.Locks) {
		r.Lock = a.Locks[at]
	}
	return a.NewError(r)
}
