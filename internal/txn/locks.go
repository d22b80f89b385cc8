package txn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

var errServerSilent = errors.New("applock: the server did not answer in time, so the transaction was rolled back")

// Acquire takes the attempt's locks in a transaction that is already open.
func (t *Transaction) Acquire(a *acquire.Attempt) error {
	if err := t.Verify(); err != nil {
		return err
	}
	total, orderErr := t.Assess(a)
	if err := a.CheckCount(total); err != nil {
		return err
	}
	if orderErr != nil {
		a.Emit(acquire.Event{Kind: acquire.EventOrder, Err: orderErr})
		if a.Strict {
			return orderErr
		}
	}
	return t.observed(a, func() (engine.Answer, error) {
		if !a.Picks() {
			return t.sendJoined(a, nil)
		}
		return t.Pick(a, func(candidates []lock.Lock) (engine.Answer, error) { return t.sendJoined(a, candidates) })
	})
}

// AcquireIfFree is Acquire without a wait, and so in any order. A refusal is only its answer: no
// error, and no event.
func (t *Transaction) AcquireIfFree(a *acquire.Attempt) (engine.Answer, error) {
	_, total, _ := t.Compare(a.Locks)
	if err := cmp.Or(t.Verify(), a.CheckCount(total)); err != nil {
		return engine.Answer{}, err
	}
	now := *a
	now.Budget = acquire.NewBudget(a.Ctx, 0)
	now.Semaphore = acquire.Semaphore{} // slot 1 is as good as any
	answer, err := t.sendJoined(&now, nil)
	if err == nil && !answer.Granted() {
		return answer, nil
	}
	return answer, t.observed(a, func() (engine.Answer, error) { return answer, err })
}

func (t *Transaction) observed(a *acquire.Attempt, ask func() (engine.Answer, error)) error {
	err := a.Observed(func() (bool, error) {
		answer, err := ask()
		if err == nil && !answer.Granted() {
			if err = a.Refusal(acquire.StageServer, answer); answer.Code == engine.Deadlock {
				t.markRollbackOnly(err)
				t.NoteError(err)
			}
		}
		return err == nil && answer.Code == engine.GrantedAfterWait, err
	})
	if err == nil {
		t.EmitHold(a)
	}
	return err
}

// sendJoined asks for the candidates or, if there are none, for those of the attempt's locks that
// the transaction may not hold.
func (t *Transaction) sendJoined(a *acquire.Attempt, candidates []lock.Lock) (engine.Answer, error) {
	t.acquiring.Lock() // or two goroutines would both take a name that is released once
	defer t.acquiring.Unlock()
	ctx, cancel := a.ServerContext()
	defer cancel()
	r := engine.Request{Locks: candidates, Joined: true}
	if candidates == nil {
		added, _, _ := t.Compare(a.Locks)
		wanted := lock.Missing(a.Locks, t.initial)
		if len(wanted) == 0 { // a failed statement may have ended the transaction, which only the server knows
			wanted, r.AllowStale = t.asTakenInitially(a.Locks), true
		}
		r.Locks = a.Engine.Needed(wanted, added)
	}
	answer, err := t.send(ctx, a, r)
	if err != nil {
		// The transaction may hold some of the locks, or none at all any more.
		if errors.Is(err, lock.ErrTimeout) { // which would promise that it can go on
			err = a.Describe(acquire.StageServer, errServerSilent)
		}
		t.markInDoubt()
		t.Abort(err)
	}
	return answer, err
}

// asTakenInitially returns the initial locks on the keys of locks. PostgreSQL before version 17
// refuses a try in another mode, even a weaker one, while somebody waits.
func (t *Transaction) asTakenInitially(locks []lock.Lock) (taken []lock.Lock) {
	for _, l := range locks {
		i, _ := slices.BinarySearchFunc(t.initial, l.Key, func(held lock.Lock, key lock.Key) int { return held.Compare(key) })
		taken = append(taken, t.initial[i])
	}
	return taken
}

// send asks the server for r, which has all or some of the attempt's locks, and records a grant.
func (t *Transaction) send(ctx context.Context, a *acquire.Attempt, r engine.Request) (answer engine.Answer, err error) {
	answer.Code = engine.Granted
	// Where one lock stands for all, it is taken even before the names are known.
	if len(r.Locks) > 0 || (len(a.Locks) == 0 && engine.Is[engine.Embedded](a.Engine)) {
		answered := false
		defer func() {
			if !answered { // the logger panicked, perhaps after the grant
				t.markInDoubt()
			}
		}()
		answer, err = t.Ask(ctx, a, t.Conn(a), r)
		if answered = true; err != nil {
			return answer, a.Failure(ctx, acquire.StageServer, err)
		}
	}
	if answer.Granted() {
		if a.Picks() {
			a.Taken = answer.Taken
		}
		t.Record(a)
	}
	return answer, nil
}

// Release undoes one Acquire of the attempt's lock.
func Release(a *acquire.Attempt) error {
	releaser, ok := a.Engine.(engine.EarlyReleaser)
	if !ok {
		return fmt.Errorf("%w: %s holds a lock until its transaction ends", lock.ErrUnsupported, a.Config.Name())
	}
	t, err := Join(a)
	if err != nil {
		return err
	}
	l := t.OwnSlot(a)
	g, _ := t.Grant(l.Key)
	if g.Protects && g.Acquired == 0 {
		return fmt.Errorf("%w by an Acquire: %.200q protects a function or statement until the transaction ends", lock.ErrNotHeld, l.Name)
	}
	// A savepoint may have undone the Acquire of a protecting lock, so the server's count could be the last.
	if !g.Protects {
		if held, err := releaser.ReleaseEarly(a.Ctx, t.Conn(a), l); err != nil {
			return err
		} else if !held {
			return fmt.Errorf("%w: %.200q", lock.ErrNotHeld, l.Name)
		}
	}
	t.Released(l.Key)
	return nil
}

// Held returns the mode in which the caller's transaction holds the attempt's lock.
func Held(a *acquire.Attempt) (lock.Mode, error) {
	if server, ok := a.Engine.(engine.Server); ok {
		c, l := a.On(a.Joined), a.Locks[0]
		if t := On(a.Joined); t != nil {
			c, l = t.Conn(a), t.OwnSlot(a)
		}
		return server.Held(a.Ctx, c, engine.Transaction, l.Key)
	}
	t, err := Join(a)
	if err != nil {
		return lock.NoLock, err
	}
	if g, held := t.Grant(a.Locks[0].Key); held {
		return a.Engine.Effective(g.Mode), nil
	}
	return lock.NoLock, nil
}
