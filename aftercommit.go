package applock

import (
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/txn"
)

// AfterCommit runs fn once tx's outermost transaction has committed, and has released its locks
// and its connection. Use it for work that may be lost in a crash, such as dropping a cache
// entry; send what must not be lost through package outbox.
//
// The functions run in the order of these calls, on the goroutine that commits, before its call
// returns. They must not use tx. If one panics the rest still run, and then the panic goes on.
// A rollback drops them, as does [ErrCommitUnknown]. A rollback to a savepoint, as after a
// failed nested call or nested Transaction, drops those added since.
//
// tx is that of a locked call or of a write's hook. The plugin sees the commit of a plain
// db.Transaction or db.Begin only on MySQL or with [Connector]; otherwise AfterCommit returns
// [ErrUnsupported]. Outside a transaction it returns [ErrNoTransaction]. After an error, or under
// DryRun, fn never runs.
//
// With [Connector], the functions of a plain db.Transaction or db.Begin start while database/sql
// still holds the connection. They run on another goroutine, and a panic goes to GORM's logger.
// Commit waits for them for up to five seconds, or until somebody starts to wait for a connection
// of the pool, so it may return before they have run.
func AfterCommit(tx *gorm.DB, fn func()) error {
	p, err := pluginOf(tx)
	switch {
	case err != nil:
		return err
	case fn == nil:
		return errNilFunc
	case tx.DryRun:
		return nil
	}
	a, err := p.locker.NewAttempt(tx)
	if err != nil {
		return err
	} else if a.Joined == nil {
		return fmt.Errorf("%w: AfterCommit needs one", ErrNoTransaction)
	}
	return txn.AfterCommit(a, fn)
}

// AfterCommit runs fn once db's transaction has committed. See [AfterCommit].
func (db *DB) AfterCommit(fn func()) error { return AfterCommit(db.gormDB, fn) }

// watchDefaultTransactions lets the plugin see the end of the transaction that GORM begins
// around a write.
func watchDefaultTransactions(db *gorm.DB) error {
	all := db.Callback()
	return errors.Join(watchDefault(all.Create()), watchDefault(all.Update()), watchDefault(all.Delete()))
}

func watchDefault[R gormx.Registrar](c gormx.Chain[R]) error {
	if c.Get(gormx.BeginCallback) == nil || c.Get(gormx.CommitCallback) == nil { // SkipDefaultTransaction
		return nil
	}
	return errors.Join(gormx.Wrap(c, gormx.BeginCallback, gormx.NoteDefaultTransaction), gormx.Wrap(c, gormx.CommitCallback, txn.WatchDefaultCommit))
}
