package write

import (
	"fmt"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txn"
)

// currentReadsKey is the setting whose clause makes a query and its preloads locking reads.
const currentReadsKey = "applock:current_reads"

// BeforeRead takes the locks of a query's scopes.
func (l *Locker) BeforeRead(db *gorm.DB) {
	if len(scopesOf(db.Statement)) > 0 && !db.DryRun {
		if db.Error == nil {
			_ = db.AddError(l.lockScopes(db))
		}
		gormx.FailRow(db)
	}
	if locking, current := db.Get(currentReadsKey); current {
		db.Statement.AddClauseIfNotExists(locking.(clause.Locking))
	}
}

func (l *Locker) lockScopes(db *gorm.DB) error {
	a, err := l.NewAttempt(db)
	if err != nil {
		return err
	}
	if a.Request, err = withScopes(a.Request, db.Statement, nil); err != nil {
		return err
	}
	if a.Joined == nil {
		return fmt.Errorf("%w: a read's Lock would end with the read; use WithAppLock", lock.ErrNoTransaction)
	}
	a.Budget = acquire.NewBudget(a.Ctx, a.Timeout)
	_, err = txn.Enter(a)
	return err
}
