package write

import (
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// sender sends one kind of write.
type sender interface {
	// try takes the names and sends the SQL. It reports whether a miss has left the transaction as it was.
	try(db *gorm.DB) (unharmed bool)
	// reset prepares another try, after the last has failed with cause.
	reset(db *gorm.DB, cause error) error
	// giveUp explains a miss that will not be repeated.
	giveUp(db *gorm.DB, unharmed bool)
}

// failure is how a try at a write has ended.
type failure uint8

const (
	// final is success, or an error that another try would meet again.
	final failure = iota
	// lostRace is a deadlock, or a snapshot that the server finds too old.
	lostRace
	// missedRow says that a write would have left out a row, as it lacks its names.
	missedRow
	// metRow says that an upsert has met such a row. It always will if no look-up can find it.
	metRow
)

// maxMetRows is how many tries show that an upsert meets a row which no look-up finds.
const maxMetRows = 8

func failureOf(a *acquire.Attempt, err error) failure {
	switch {
	case err == nil:
		return final
	case errors.Is(err, errRowMoved):
		return missedRow
	case engine.IsFenceError(err):
		return metRow
	case errors.Is(err, lock.ErrDeadlock) && len(a.Intercepts) > 0: // a test may have asked for it
		return final
	case errors.Is(err, lock.ErrDeadlock) || a.Engine.Deadlocked(err) || a.Engine.Classify(err) == engine.Stale:
		return lostRace
	default:
		return final
	}
}

// repeatsAlone reports whether a statement that has rolled its own transaction back tries again, after so many tries.
func (f failure) repeatsAlone(tries int, timeLeft bool) bool {
	return f != final && (tries <= minRestarts || timeLeft) && (f != metRow || tries < maxMetRows)
}

// repeatsInPlace is repeatsAlone for a transaction that goes on, and that the failure has not harmed.
func (f failure) repeatsInPlace(tries int) bool {
	return (f == missedRow || f == metRow) && tries <= minRestarts
}

// repeat sends a write until it has not failed because of its locks. A statement whose transaction
// holds nothing else lets go of its names and rows, and asks again. Any other can only add names.
// No hook runs in between.
func (s *statement) repeat(db *gorm.DB, w sender) {
	for s.tries = 1; ; s.tries++ {
		spent, began := s.spent, time.Now()
		unharmed := w.try(db)
		cause := db.Error
		if cause == nil || s.rows == nil {
			return
		}
		s.spent = spent + time.Since(began)
		switch f := failureOf(s.rows.Attempt, cause); {
		case s.canBeginAgain && f.repeatsAlone(s.tries, s.rows.Resumed(s.spent).Left() != 0):
			s.letGo()
		case !s.canBeginAgain && unharmed && f.repeatsInPlace(s.tries):
			s.rows.checkAgain(f == metRow)
		case f == missedRow || f == metRow:
			w.giveUp(db, unharmed)
			return
		default:
			return
		}
		db.Error, db.RowsAffected, s.stmt.Vars = nil, 0, nil
		s.stmt.SQL.Reset()
		if err := w.reset(db, cause); err != nil {
			s.fail(db, err)
			return
		}
	}
}

// fenceNeedsSavepoint reports whether only a savepoint lets the statement try again after its fence has failed it.
func (s *statement) fenceNeedsSavepoint() bool {
	fencer := s.rows.Engine.Upserts()
	return !s.canBeginAgain && fencer.FenceAborts() && !fencer.IsMerge()
}

// sendFenced sends a write that fails on a row whose names are not held.
func (s *statement) sendFenced(db *gorm.DB, next gormx.Callback, inSavepoint bool) (unharmed bool) {
	if !inSavepoint {
		next(db)
		return !s.rows.Engine.Upserts().FenceAborts()
	}
	writes := s.t.Writes.Load()
	err := s.t.Savepoint(s.rows.Attempt, func() error {
		next(db)
		return db.Error
	})
	if db.Error == nil {
		_ = db.AddError(err)
	} else if s.t.Writes.Load() != writes { // the rollback may have undone another goroutine's write
		s.t.Abort(db.Error)
		return false
	}
	return true
}

// letGo gives back the connection, so that all names can be taken in order and waited for in the queue.
func (s *statement) letGo() {
	_ = s.end(false)
	s.t, s.pool, s.cancel = nil, nil, nil
}

// checkAgain has the next confirm read the rows, with row locks if pin.
func (l *rowLocks) checkAgain(pin bool) { l.writes, l.alwaysPin = -1, pin }
