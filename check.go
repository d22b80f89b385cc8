package applock

import (
	"crypto/rand"
	"errors"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/txn"
	"github.com/gorm-applock/applock/internal/write"
)

// Check verifies at start-up that locking works. It finds a missing plugin, a bad template in one
// of the models, another plugin that has replaced the callbacks of their writes, a server or
// principal that refuses locks, and a server or proxy that grants a lock to everybody.
//
// It takes and releases one lock on a random name. If the pool has a spare connection, Check
// requests the same name on it, and returns [ErrUnsupported] if that is granted too.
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
	return errors.Join(append(errs, checkServer(db))...)
}

func checkServer(db *gorm.DB) error {
	unobserved := setting(func(c *config) { c.Observers, c.Intercepts, c.Strict, c.Timeout, c.Retries = nil, nil, false, 0, 0 })
	c, err := newCall(db, []string{"applock:check:" + rand.Text()}, []Option{unobserved}, callKind{})
	if err != nil || db.DryRun {
		return err
	}
	return txn.Check(c.Attempt, c.db)
}
