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
	"github.com/gorm-applock/applock/internal/txstate"
)

var errServerSilent = errors.New("applock: the server did not answer in time, so the transaction was rolled back")

// Acquire takes the attempt's locks in a transaction that is already open.
func (t *Transaction) Acquire(a *acquire.Attempt) (acquire.Result, error) {
	return t.acquire(a, func(a *acquire.Attempt) (engine.Answer, error) { return t.sendJoined(a, nil) })
}

// acquire has sendAll ask for the locks, unless the attempt picks among them.
func (t *Transaction) acquire(a *acquire.Attempt, sendAll func(*acquire.Attempt) (engine.Answer, error)) (acquire.Result, error) {
	a = a.By(t.Holder)
	t.foretellOwn(a)
	total, orderErr := t.Assess(a)
	if err := cmp.Or(t.Verify(), a.CheckCount(total)); err != nil {
		return acquire.Result{}, err
	}
	if orderErr != nil {
		a.Emit(acquire.Event{Kind: acquire.EventOrder, Err: orderErr})
		if a.Strict {
			return acquire.Result{}, orderErr
		}
	}
	return t.observed(a, func() (engine.Answer, error) {
		if !a.Picks() {
			return sendAll(a)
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
	r := a.Request
	r.Timeout, r.Semaphore = 0, acquire.Semaphore{} // slot 1 is as good as any
	answer, err := t.sendJoined(a.For(r).Restarted(), nil)
	if err == nil && !answer.Granted() {
		return answer, nil
	}
	_, err = t.observed(a, func() (engine.Answer, error) { return answer, err })
	return answer, err
}

func (t *Transaction) observed(a *acquire.Attempt, ask func() (engine.Answer, error)) (acquire.Result, error) {
	result, err := a.Observed(func() (engine.Answer, error) {
		answer, err := ask()
		if err != nil || answer.Granted() {
			return answer, err
		}
		err = a.Refusal(acquire.StageServer, answer)
		if answer.Code == engine.Deadlock {
			t.MarkRollbackOnly(err)
			t.NoteError(err)
		} else if errors.Is(err, engine.ErrReadOnly) {
			t.MarkInDoubt() // so that the pool dials the new primary
		}
		return answer, err
	})
	if err == nil {
		t.EmitHold(a, result)
	}
	return result, err
}

// sendJoined asks for the candidates or, if there are none, for those of the attempt's locks that
// the transaction may not hold.
func (t *Transaction) sendJoined(a *acquire.Attempt, candidates []lock.Lock) (engine.Answer, error) {
	t.acquiring.Lock() // or two goroutines would both take a name that is released once
	defer t.acquiring.Unlock()
	t.SetAsking(true)
	defer t.SetAsking(false)
	ctx, cancel := a.ServerContext()
	defer cancel()
	r := engine.Request{Locks: candidates, Joined: true}
	if candidates == nil {
		all := slices.Concat(a.Locks, a.Witness)
		added, _, _ := t.Compare(all)
		wanted := lock.Missing(all, t.initial)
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
		t.MarkInDoubt()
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
	if len(r.Locks) > 0 || (len(a.Locks) == 0 && a.Traits.OneLock) {
		answered := false
		defer func() {
			if !answered { // the logger panicked, perhaps after the grant
				t.MarkInDoubt()
			}
		}()
		answer, err = t.Ask(ctx, a, t.Conn(a), r)
		answered = true
		if err != nil {
			return answer, a.Failure(ctx, acquire.StageServer, err)
		}
	}
	if !answer.Granted() {
		return answer, nil
	}
	if answer.AfterSnapshot {
		t.NoteRead()
	}
	t.Add(a, a.Witness)
	anyNew := t.Add(a, a.Taken(answer))
	if anyNew && !a.AllowStale {
		t.NoteNewLock()
	}
	if answer.Read {
		t.NoteRead()
	}
	return answer, nil
}

// Release undoes one Acquire of the attempt's lock.
func Release(a *acquire.Attempt) error {
	release, err := a.Engine.EarlyRelease()
	if err != nil {
		return err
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
		if held, err := release(a.Ctx, t.Conn(a), l); err != nil {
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
	t, granted := On(a.Joined), lock.Lock{Key: a.Locks[0].Key, Mode: lock.NoLock}
	if t == nil {
		return a.Engine.Held(a.Ctx, a.On(a.Joined), granted)
	}
	if err := t.Verify(); errors.Is(err, txstate.ErrEndedByServer) {
		return lock.NoLock, err
	}
	granted.Key = t.OwnSlot(a).Key
	if g, held := t.Grant(granted.Key); held {
		granted.Mode = g.Mode
	}
	return a.Engine.Held(a.Ctx, t.Conn(a), granted)
}
