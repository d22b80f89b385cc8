package applock

import (
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/txn"
	"github.com/gorm-applock/applock/internal/write"
)

// Check verifies at start-up that locking works. It finds a missing plugin, a bad template in one
// of the models, another plugin that has replaced the callbacks of their writes, a server or
// principal that refuses locks, and a server or proxy that grants a lock to everybody.
//
// On each source of the database it takes a random name as a transaction's lock, and as a session
// lock where there can be one. If the pool has a spare connection, Check requests the same name on it,
// and returns [ErrUnsupported] if that is granted too.
//
// It does not check that the models' tables exist. Call it after you have registered every other
// plugin.
func Check(db *gorm.DB, models ...any) error {
	p, err := pluginOf(db)
	if err != nil {
		return err
	}
	var errs []error
	callbacksChecked := false
	for _, m := range models {
		declared, err := p.locker.Models.OfRecord(db, m)
		if declared != nil && !callbacksChecked {
			callbacksChecked, err = true, write.CheckCallbacks(db, m)
		}
		errs = append(errs, err)
	}
	return errors.Join(append(errs, checkSources(db))...)
}

// checkSources checks the server that db writes to, and those of dbresolver's other tables. Those may be
// databases in which nothing locks, so there only a lock that would exclude nobody is a fault.
func checkSources(db *gorm.DB) error {
	err := checkServer(db)
	if gormx.InTransaction(db) {
		return err
	}
	for _, name := range gormx.ResolverNames(db) {
		other := checkServer(gormx.Reset(db).Table(name))
		if errors.Is(other, ErrUnsupported) && !errors.Is(other, engine.ErrReadOnly) {
			err = errors.Join(err, fmt.Errorf("the source of %s: %w", name, other))
		}
	}
	return err
}

// checkServer tries each source to which dbresolver may send db's writes.
func checkServer(db *gorm.DB) error {
	c, err := newCall(db, nil, nil, callKind{})
	if err != nil || db.DryRun {
		return err
	}
	errs := []error{c.checkLocks(c.Attempt)}
	for _, source := range gormx.SourcesOf(c.db) {
		if source == c.DB || c.Joined != nil {
			continue
		}
		route, err := c.plugin.locker.Pools.Route(gormx.OnPool(c.db, source))
		if err == nil {
			err = c.checkLocks(c.Along(route))
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (c call) checkLocks(a *acquire.Attempt) error {
	if err := txn.Check(txn.Probe(a), c.db); err != nil {
		return err
	}
	return txn.CheckSession(&c.plugin.sessions, txn.Probe(a))
}
