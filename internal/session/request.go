package session

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// request is one try at a session lock.
type request struct {
	settings
	pool    *pool
	attempt *acquire.Attempt
	holder  *acquire.Holder
	// granted is set once the server has granted the lock.
	granted *Handle
}

func (r *request) admit() (*Handle, acquire.Result, error) {
	a, done := r.attempt, false
	defer func() {
		if !done && r.granted != nil { // an observer panicked
			_ = r.granted.Release()
		} else if !done {
			r.holder.End()
		}
	}()
	result, err := r.holder.Admit(a, r.askAll, func(bool) {})
	if err != nil {
		return nil, result, err
	}
	r.holder.Add(a, []lock.Lock{r.granted.lock})
	r.holder.EmitHold(a, result)
	if !r.scoped {
		h := r.granted
		context.AfterFunc(h.ctx, func() {
			if h.Lost() != nil { // its owner may never call Release
				defer logPanic(h.attempt)
				defer func() { _ = h.Release() }()
				h.endHold()
			}
		})
	}
	done = true
	return r.granted, result, nil
}

// step returns the attempt for one exchange with the server.
func (r *request) step() *acquire.Attempt {
	if r.stepTimeout == 0 {
		return r.attempt
	}
	return r.attempt.Within(acquire.NewBudget(r.attempt.Ctx, r.stepTimeout))
}

// dialStep is step for getting a connection. A new one gets longer, as the driver may have to wait
// out a frozen host before it tries the next in the DSN.
func (r *request) dialStep() *acquire.Attempt {
	if r.stepTimeout == 0 || r.pool.DB.Stats().Idle > 0 {
		return r.step()
	}
	return r.attempt.Within(acquire.NewBudget(r.attempt.Ctx, candidateDial))
}

// ask tries on a shared connection. Then it waits at the server on a connection of its own, or, if
// it can get none, tries again at intervals.
func (r *request) ask(locks []lock.Lock) (engine.Answer, error) {
	a := r.attempt
	answer, err := r.try(locks)
	if a.Picks() || locks[0].NoWait {
		return answer, err
	}
	for mayMove := true; err == nil && answer.Code == engine.TimedOut && a.Left() != 0; {
		c := r.pool.reserveForWait()
		if c == nil {
			inTime := r.pause(locks)
			if !inTime {
				break
			}
			answer, err = r.try(locks)
		} else {
			answer, err = r.askApart(c, locks, mayMove)
			if errors.Is(err, acquire.ErrNoConnection) {
				answer, err = engine.Answer{Code: engine.TimedOut}, nil // as the server has just answered
			} else if answer.Granted() && r.granted == nil {
				mayMove = false
				answer, err = r.try(locks)
			} else if !answer.Granted() && r.stepTimeout == 0 {
				break
			}
		}
		if answer.Granted() {
			answer.Code = engine.GrantedAfterWait
		}
	}
	return answer, err
}

// pause reports whether there is time for another try. The more callers poll, the longer each
// pauses, so that they leave the shared connections free for the holders.
func (r *request) pause(locks []lock.Lock) bool {
	const perCaller = 2 * time.Millisecond
	defer r.holder.Waiting(locks)()
	interval := max(acquire.PollInterval, time.Duration(r.pool.polling.Add(1))*perCaller)
	defer r.pool.polling.Add(-1)
	if left := r.attempt.Left(); left != lock.Forever {
		interval = min(interval, left)
	}
	return acquire.Sleep(r.attempt.Ctx, interval)
}

// try asks without a wait, on a connection that others use too.
func (r *request) try(locks []lock.Lock) (engine.Answer, error) {
	locks = slices.Clone(locks)
	for i := range locks {
		locks[i].NoWait = true
	}
	for {
		c, opened, err := r.pool.connection(r.dialStep(), locks)
		if err != nil {
			return engine.Answer{}, err
		} else if c == nil {
			return noConnection, nil
		}
		if answer, tryAnother, err := r.tryOn(c, opened, r.step(), locks); !tryAnother {
			return answer, err
		}
	}
}

var noConnection = engine.Answer{Code: engine.TimedOut, Cause: acquire.ErrNoConnection}

// tryOn asks for another connection if c has died, unless this request was the first to use it and
// c was not closed by another that gave up.
func (r *request) tryOn(c *conn, opened bool, a *acquire.Attempt, locks []lock.Lock) (_ engine.Answer, tryAnother bool, _ error) {
	defer c.leave(a)
	if answer, err := r.probe(c, a, locks); err != nil || !answer.Granted() || r.granted != nil {
		return answer, false, err
	}
	ctx, cancel := a.ServerContext()
	defer cancel()
	var answer engine.Answer
	var h *Handle
	var sent bool
	inTime, err := c.exchange(ctx, a, func(detached context.Context) (err error) {
		sent = ctx.Err() == nil
		if sent {
			answer, h, err = c.take(detached, r, a, locks)
		}
		return err
	}, func() {
		if h != nil {
			h.unlock()
		}
	})
	switch {
	case !inTime || err == nil && !sent:
		return engine.Answer{}, false, a.Failure(ctx, acquire.StageServer, err)
	case err != nil:
		cause := context.Cause(c.ctx)
		return engine.Answer{}, cause != nil && (!opened || !sent || errors.Is(cause, errNoAnswer)), a.Failure(ctx, acquire.StageServer, err)
	}
	r.granted = h
	return answer, false, nil
}

// probe comes before a request shares a lock that c holds. Only on another connection does the server
// put it behind those who wait for the name. A grant without a handle lets the request go on to c.
func (r *request) probe(c *conn, a *acquire.Attempt, locks []lock.Lock) (engine.Answer, error) {
	held, arrived, goOn := c.held(locks[0].Key), time.Now(), engine.Answer{Code: engine.Granted}
	if held == nil || !c.compatible(held.Lock, locks[0]) {
		return goOn, nil
	}
	ctx, cancel := a.ServerContext()
	defer cancel()
	select {
	case c.probing <- struct{}{}:
		defer func() { <-c.probing }()
	case <-ctx.Done():
		return engine.Answer{}, a.Failure(ctx, acquire.StageServer, nil)
	}
	covered := c.covers(held.Lock, locks[0])
	if covered && held.probed.After(arrived) {
		return goOn, nil
	}
	apart, asked := c.reserve(func(int) bool { return c.HasSpareConnection() }), time.Now()
	if apart == nil {
		return goOn, nil
	}
	answer, err := r.askApart(apart, locks, covered)
	if answer.Granted() {
		held.probed = asked
	}
	return answer, err
}

// askApart asks on c, which holds nothing, and so may wait. If it is granted the lock while enough
// connections are shared already and mayMove is set, it releases the lock again, for the caller to
// take on one of those.
func (r *request) askApart(c *conn, locks []lock.Lock, mayMove bool) (answer engine.Answer, err error) {
	a, inDoubt := r.step(), true
	defer func() {
		if inDoubt {
			c.fail(errInDoubt)
		}
		c.leave(a)
	}()
	if err := c.connect(r.dialStep()); err != nil {
		return answer, err
	}
	a = r.step()
	ctx, cancel := a.ServerContext()
	defer cancel()
	answer, err = c.ask(ctx, r, a, locks)
	if err == nil && answer.Granted() {
		if !c.mayKeep(!mayMove) {
			_, err = c.server.ReleaseSession(ctx, c.on(a), answer.Taken[0])
		} else {
			r.granted, err = c.attach(r, a, answer.Taken[0])
		}
	}
	if err != nil {
		return engine.Answer{}, a.Failure(ctx, acquire.StageServer, err)
	}
	inDoubt = false
	return answer, nil
}
