package applock

import (
	"fmt"

	"gorm.io/gorm"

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
// db.Transaction, db.Begin or db.CreateInBatches only on MySQL, with [JoinContext] or with
// [Connector]; otherwise AfterCommit returns [ErrUnsupported]. Outside a transaction it returns [ErrNoTransaction]. After an error, or under
// DryRun, fn never runs.
//
// With [Connector] alone, the functions of a plain db.Transaction or db.Begin start while database/sql
// still holds the connection. They run on another goroutine, and a panic goes to GORM's logger.
// Commit waits for them for up to five seconds, or until somebody starts to wait for a connection
// of the pool, so it may return before they have run.
//
// With [Retry], only the functions of the attempt that committed run. Savepoints are seen only if
// they go through tx, one statement to a call; those of a stored procedure are not.
func AfterCommit(tx *gorm.DB, fn func()) error {
	c, err := newCall(tx, nil, nil, callKind{})
	switch {
	case err != nil:
		return err
	case fn == nil:
		return errNilFunc
	case tx.DryRun:
		return nil
	case c.Joined == nil:
		return fmt.Errorf("%w: AfterCommit needs one", ErrNoTransaction)
	}
	return txn.AfterCommit(c.Attempt, fn)
}

// AfterCommit runs fn once db's transaction has committed. See [AfterCommit].
func (db *DB) AfterCommit(fn func()) error { return AfterCommit(db.gormDB, fn) }
