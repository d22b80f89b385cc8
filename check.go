package applock

import (
	"crypto/rand"
	"errors"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/txn"
	"github.com/gorm-applock/applock/internal/write"
)

// Check finds at start-up what would otherwise fail on first use, or not at all: a missing plugin,
// a bad template of one of the models, a plugin that has replaced the callbacks of their writes,
// a server or principal that refuses locks, or a server or
// proxy that grants them to everybody.
//
// It takes and releases one lock, on a name that nobody else uses. If the pool has a second
// connection to spare, that one must be refused the name meanwhile; if it is not, Check returns
// [ErrUnsupported].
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
	unobserved := setting(func(c *config) { c.Observers, c.Intercepts, c.Strict = nil, nil, false })
	c, err := newCall(db, []string{"applock:check:" + rand.Text()}, []Option{Timeout(0), Retry(0), unobserved})
	if err != nil || db.DryRun {
		return err
	}
	defer c.limit()()
	return txn.Check(c.Attempt, c.db)
}
