package txstate

import (
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
)

// WatchDefaultBegin wraps the callback that begins GORM's default transaction around a write. The
// handle of a hook or an association shares nothing with the write but that transaction.
func WatchDefaultBegin(begin gormx.Callback) gormx.Callback {
	return func(db *gorm.DB) {
		joined := gormx.InTransaction(db)
		begin(db)
		if joined {
			return
		}
		ref := Use(db.Config, db.Statement.ConnPool)
		if ref.Record == nil {
			return
		}
		defer ref.Done()
		forgetAbandoned()
		ref.mu.Lock()
		defer ref.mu.Unlock()
		if ref.holder == nil { // else Begin has nested in a context's transaction
			ref.begunBy, ref.write = GORM, db.Statement
			ref.keep(ref.key)
		}
	}
}

// WatchDefaultCommit wraps the callback that ends that transaction.
func WatchDefaultCommit(commit gormx.Callback) gormx.Callback {
	return func(db *gorm.DB) {
		r := Of(db.Statement.ConnPool)
		if r == nil || !r.begunAround(db.Statement) {
			commit(db)
			return
		}
		if db.Error == nil {
			_ = db.AddError(r.verifyBeforeCallersCommit())
		}
		fns := r.takeAfterCommit() // to run here, where the connection is back in the pool
		commit(db)
		if db.Error == nil {
			defer runInOrder(fns)
		}
		// After a failure database/sql may still be rolling back, which a watcher or Poll will see.
		if db.Error == nil || r.Holder() == nil && !r.Watched() {
			r.Ended(false, nil)
		}
	}
}

func (r *Record) begunAround(write *gorm.Statement) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.write == write
}
