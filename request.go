package applock

import (
	"context"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

var (
	errNilFunc = fmt.Errorf("%w: fn is nil", ErrInvalid)
	errNoNames = fmt.Errorf("%w: there is no resource to lock", ErrInvalid)
	errAlso    = fmt.Errorf("%w: this call takes one name, and no Also", ErrInvalid)
)

// request applies opts, and returns the request for resources.
func (c *config) request(resources []string, opts []Option) (acquire.Request, error) {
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
	return acquire.Request{Options: c.Options}.With(locks)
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

func newCall(db *gorm.DB, resources []string, opts []Option) (call, error) {
	p, err := pluginOf(db)
	if err != nil {
		return call{}, err
	}
	db = gormx.OnSource(db)
	a, err := p.locker.NewAttempt(db)
	if err != nil {
		return call{}, err
	}
	c := config{Options: a.Options}
	a.Request, err = c.request(resources, opts)
	a.Budget = acquire.NewBudget(a.Ctx, a.Timeout)
	return call{Attempt: a, plugin: p, db: db, mode: c.mode, hasAlso: len(c.also) > 0}, err
}

// limit puts a call that may begin a transaction under GORM's default transaction timeout.
func (c call) limit() context.CancelFunc {
	cancel := c.LimitTransaction()
	c.db.Statement.Context = c.Ctx
	return cancel
}
