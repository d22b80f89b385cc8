package soak_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/engine"
)

var errBusy = errors.New("the names are busy")

// job is a request that a worker is serving.
type job struct {
	request
	worker  *worker
	db      *gorm.DB // with the job's context
	call    int64
	cancel  context.CancelFunc
	resumed chan struct{}
	// term identifies a hold's latest grant.
	term int64
}

func (j *job) serve() {
	defer j.worker.jobs.Delete(j.call)
	defer j.cancel()
	if j.CancelAfter > 0 {
		defer time.AfterFunc(j.CancelAfter, j.cancel).Stop()
	}
	var replayed bool
	var err error
	t := &teller{job: j, transfer: j.Transfer}
	if j.Path.isTransfer() {
		replayed, err = t.run()
	} else {
		err = j.runHold()
	}
	// No fault explains these, and a request that fails leaves nothing for the checks to find.
	readOnly := j.worker.settings.Replicated && errors.Is(err, engine.ErrReadOnly)
	for _, refusal := range []error{applock.ErrInvalid, applock.ErrUnsupported, applock.ErrStaleSnapshot, applock.ErrNotHeld} {
		if errors.Is(err, refusal) && !readOnly {
			_ = j.worker.report(fmt.Errorf("%+v was refused: %w", j.request, err))
		}
	}
	result := answer(j.call, err)
	result.Seen, result.Announces, result.Replayed, result.Term = t.seen, t.announces, replayed, j.term
	j.worker.emit(result)
}

// pauseAt waits to be resumed, if the request asks for that here. tx is nil between transactions.
func (j *job) pauseAt(point pausePoint, tx *gorm.DB) (err error) {
	if j.Pause != point {
		return nil
	}
	paused := event{Call: j.call, Term: j.term}
	if tx != nil {
		if paused.Place, err = placeOf(tx); err != nil {
			return err
		}
	}
	j.Pause = "" // a retry runs straight through
	j.worker.emit(paused)
	<-j.resumed
	return nil
}

func answer(call int64, err error) event {
	if err == nil {
		return event{Call: call, Outcome: acknowledged}
	}
	e := event{Call: call, Outcome: failed, Error: err.Error(), Canceled: errors.Is(err, context.Canceled), TimedOut: errors.Is(err, applock.ErrTimeout)}
	if errors.Is(err, applock.ErrCommitUnknown) {
		e.Outcome = commitUnknown
	} else if errors.Is(err, errBusy) {
		e.Outcome = busy
	}
	return e
}
