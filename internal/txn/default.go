package txn

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
)

// WatchDefaultCommit wraps the callback that ends GORM's default transaction around a write, so
// that the plugin sees that end.
func WatchDefaultCommit(commit gormx.Callback) gormx.Callback {
	return func(db *gorm.DB) {
		var t *Transaction
		if gormx.ForgetDefaultTransaction(db) {
			t = On(db.Statement.ConnPool)
		}
		if t == nil || !t.HasAfterCommit() {
			commit(db)
			return
		}
		if db.Error == nil {
			_ = db.AddError(t.verifyBeforeCallersCommit())
		}
		t.endFollows.Store(true)
		// After a failure database/sql may still be rolling back, and what Join set up will see that end.
		if commit(db); db.Error == nil {
			t.ended(true, nil)
		}
	}
}
