package applock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// request is one call's wish for locks. Every entry point builds one, and it goes the
// same way from there: names, queue (admit.go), transaction (begin.go), engine.
type request struct {
	route
	config
	plugin *Plugin
	ctx    context.Context
	// tracer carries the logger, and nothing of the caller's statement.
	tracer  *gorm.DB
	session bool

	// releasable marks an Acquire, which Release can undo.
	releasable bool

	// named are the locks that the caller spelled out, and locks those of the
	// present try. Both are sorted.
	named, locks []lock.Lock
	started      time.Time
	// endsWithContext: the server was told to wait only until the context's deadline.
	endsWithContext bool
}

// newRequest starts a request on db, as it is routed, with no names yet.
func (p *Plugin) newRequest(db *gorm.DB) (*request, error) {
	route, err := p.routeOf(db)
	if err != nil {
		return nil, err
	}
	r := &request{route: route, config: p.defaults, plugin: p, ctx: db.Statement.Context, tracer: &gorm.DB{Config: db.Config}, started: time.Now()}
	if t := p.transactionOn(route.joined); t != nil {
		t.inherit(&r.lasting)
	}
	return r, nil
}

// requestFor is the request of a call.
func requestFor(db *gorm.DB, resources []string, opts []Option) (*request, error) {
	p, err := pluginOf(db)
	if err != nil {
		return nil, err
	}
	r, err := p.newRequest(db)
	if err != nil {
		return nil, err
	}
	if err := r.add(resources, opts); err != nil {
		return nil, err
	}
	return r, r.seal()
}

// add applies a call's options and adds its names, which seal must then sort.
func (r *request) add(resources []string, opts []Option) error {
	if err := r.apply(opts); err != nil {
		return err
	}
	r.named = slices.Grow(r.named, len(resources)+len(r.also))
	for _, resource := range resources {
		r.named = append(r.named, r.lockOn(resource, r.mode))
	}
	for _, claim := range r.also {
		r.named = append(r.named, r.lockOn(claim.Resource, claim.Mode))
	}
	return nil
}

func (r *request) seal() error {
	r.named = lock.Normalize(r.named)
	r.locks = r.named
	return r.validate()
}

func (r *request) lockOn(resource string, mode Mode) lock.Lock {
	return lock.Lock{Key: lock.Key{Name: resource, Principal: r.principal}, Mode: lock.Mode(mode)}
}

// validate refuses the present locks before anything is sent.
func (r *request) validate() error {
	if len(r.locks) > r.maxLocks {
		return r.tooMany(len(r.locks))
	}
	for _, l := range r.locks {
		if err := lock.CheckName(l.Name); err != nil {
			return err
		}
	}
	return nil
}

func (r *request) tooMany(names int) error {
	return fmt.Errorf("%w: the transaction would hold %d names and MaxLocks is %d; lock a name that stands for them all, "+
		"or write models under SkipModelLocks", ErrTooManyLocks, names, r.maxLocks)
}

func (r *request) audience() audience {
	return audience{ctx: r.ctx, observers: r.observers, session: r.session}
}

func (r *request) on(pool gorm.ConnPool) engine.Conn { return engine.Conn{Pool: pool, DB: r.tracer} }

// left is what remains of the timeout.
func (r *request) left() time.Duration {
	if r.timeout <= 0 {
		return r.timeout
	}
	return max(r.timeout-time.Since(r.started), 0)
}

// within bounds a step by d, unless the timeout leaves that to the context.
func (r *request) within(d time.Duration) (context.Context, context.CancelFunc) {
	if r.timeout <= 0 || d < 0 { // d overflowed
		return r.ctx, func() {}
	}
	return context.WithTimeout(r.ctx, d)
}

// serverContext ends well after the server should have answered, as its end costs
// the connection. MySQL may overshoot by a second.
func (r *request) serverContext() (context.Context, context.CancelFunc) {
	if r.timeout == 0 {
		return context.WithTimeout(r.ctx, cleanupTimeout)
	}
	return r.within(r.left() + 1500*time.Millisecond)
}

// serverWait is how long the server may wait. It stays a little inside the context's
// deadline, so that the server ends the wait and the connection survives.
func (r *request) serverWait() time.Duration {
	wait := r.left()
	r.endsWithContext = false
	if deadline, ok := r.ctx.Deadline(); ok && wait != 0 {
		until := time.Until(deadline)
		if wait == Forever || until < wait {
			r.endsWithContext = true
			return max(until-min(until/5, 50*time.Millisecond), time.Millisecond)
		}
	}
	return wait
}

// refusal is the error for an answer that is no grant.
func (r *request) refusal(stage Stage, answer engine.Answer) *Error {
	e := &Error{Code: int(answer.Code), Waited: time.Since(r.started), Stage: stage}
	if answer.At < len(r.locks) {
		e.Resource, e.Mode = r.locks[answer.At].Name, Mode(r.locks[answer.At].Mode)
	}
	switch cause := answer.Cause; {
	case answer.Code == engine.Deadlock:
		e.Err = lock.Wrap(ErrDeadlock, cause)
	case r.ctx.Err() != nil:
		e.Code, e.Err = int(engine.Canceled), lock.Canceled(r.ctx)
	case answer.Code == engine.TimedOut && r.endsWithContext && stage == StageServer:
		e.Code, e.Err = int(engine.Canceled), lock.Wrap(ErrCanceled, context.DeadlineExceeded)
	case answer.Code == engine.TimedOut:
		e.Err = lock.Wrap(ErrTimeout, cause)
	case answer.Code == engine.Canceled:
		e.Err = lock.Wrap(ErrCanceled, cause)
	case errors.Is(cause, ErrStaleSnapshot) || errors.Is(cause, ErrUnsupported):
		e.Err = cause
	default:
		e.Err = lock.Wrap(ErrInvalid, cause)
	}
	return e
}

// failure is the error for a step, run under ctx, that got no answer.
func (r *request) failure(ctx context.Context, stage Stage, err error) error {
	if ctx.Err() != nil {
		r.endsWithContext = false
		return r.refusal(stage, engine.Answer{Code: engine.TimedOut})
	}
	e := r.refusal(stage, engine.Answer{Code: engine.Invalid})
	e.Err = fmt.Errorf("applock: lock request failed: %w", err)
	return e
}
