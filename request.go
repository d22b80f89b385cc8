package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

var (
	errNilFunc = fmt.Errorf("%w: fn is nil", ErrInvalid)
	errNoNames = fmt.Errorf("%w: there is no resource to lock", ErrInvalid)
	errAlso    = fmt.Errorf("%w: this call takes one name, and no Also", ErrInvalid)
)

// callKind is what a function of this package makes of its options, beyond what they say.
type callKind struct {
	session, releasable bool
	// try does not wait by default, and a busy name is no error. free is a try whose timeout is for the pool.
	try, free bool
	// lead waits for ever.
	lead bool
}

// request applies opts, and returns the request for resources.
func (c *config) request(resources []string, opts []Option, kind callKind) (acquire.Request, error) {
	if kind.try {
		c.Timeout = 0
	}
	if c.Semaphore.Slots == 0 && len(resources) > 0 {
		c.Semaphore.Name = resources[0] // for Slots, if that is among opts
	}
	if err := c.apply(opts); err != nil {
		return acquire.Request{}, err
	}
	if c.Semaphore.Slots == 0 {
		c.Semaphore.Name = ""
	}
	locks := make([]lock.Lock, 0, len(resources)+len(c.also))
	add := func(resource string, mode Mode) {
		locks = append(locks, lock.Lock{Key: lock.Key{Name: resource, Principal: c.Principal}, Mode: lock.Mode(mode)})
	}
	for _, resource := range resources {
		add(resource, c.mode)
	}
	for _, claim := range c.also {
		add(claim.Resource, claim.Mode)
	}
	r := acquire.Request{Options: c.Options, Releasable: kind.releasable, Try: kind.try || kind.free}
	if kind.session {
		r.Owner = engine.Session
	}
	if kind.lead {
		r.Timeout, r.Retries = Forever, 0
	}
	return r.With(locks)
}

// call is a call of this package whose arguments have been checked.
type call struct {
	*acquire.Attempt
	plugin *Plugin
	// db is the call's own copy, routed as a write would be.
	db      *gorm.DB
	mode    Mode
	hasAlso bool
}

func newCall(db *gorm.DB, resources []string, opts []Option, kind callKind) (call, error) {
	p, err := pluginOf(db)
	if err != nil {
		return call{}, err
	}
	db = gormx.OnSource(db)
	if db.Error != nil {
		return call{}, db.Error
	}
	var c config
	a, err := p.locker.NewAttempt(db, func(options acquire.Options, _ acquire.Route) (acquire.Request, error) {
		c.Options = options
		return c.request(resources, opts, kind)
	})
	if err != nil {
		return call{}, err
	}
	warnIgnored(a.Route, a.Request, c.given)
	if kind.lead {
		warn(a.Route, c.given&(timeoutOption|retryOption), "on Lead, which waits until its context ends")
	}
	return call{Attempt: a, plugin: p, db: db, mode: c.mode, hasAlso: len(c.also) > 0}, nil
}
