package gormx

import (
	"context"
	"database/sql"
	"errors"
	"reflect"
	"strings"
	"sync"

	"gorm.io/gorm"
)

// On MySQL and SQLite a failed statement can roll the transaction back without database/sql
// noticing. Later statements then commit one by one.

// ErrEndedByServer is why a transaction that a probe did not find cannot go on.
var ErrEndedByServer = errors.New("the server has ended the transaction, by a rollback or by the implicit commit of DDL")

// probing has a channel, closed at its end, for each probe of MySQL that is under way.
var probing sync.Map

// ProbeMySQL returns an error unless the server still has tx open. It reads no rows, since a
// statement of another goroutine would break a connection that has rows open. suspect says that a
// statement has failed in a way that may roll back.
func ProbeMySQL(ctx context.Context, dialector gorm.Dialector, tx gorm.ConnPool, suspect bool) (err error) {
	if suspect { // without autocommit a new transaction hides the end of the old one
		_, err = tx.ExecContext(ctx, "SELECT EXP(710 - 710 * @@autocommit)") // which overflows for 0
	}
	if err == nil && isMariaDB(dialector) {
		_, err = tx.ExecContext(ctx, "SELECT EXP(710 - 710 * @@in_transaction)")
	} else if err == nil {
		// Outside a transaction a savepoint is gone as soon as it is made. Two probes would release each other's.
		done := make(chan struct{})
		for other, busy := probing.LoadOrStore(tx, done); busy; other, busy = probing.LoadOrStore(tx, done) {
			<-other.(chan struct{})
		}
		defer close(done)
		defer probing.Delete(tx)
		if _, err = tx.ExecContext(ctx, "SAVEPOINT applock_probe"); err == nil {
			_, err = tx.ExecContext(ctx, "RELEASE SAVEPOINT applock_probe")
		}
	}
	if err != nil && ctx.Err() == nil && !errors.Is(err, sql.ErrTxDone) {
		return ErrEndedByServer
	}
	return err
}

// isMariaDB reads the version that GORM's MySQL driver has asked for, without importing that driver.
func isMariaDB(dialector gorm.Dialector) bool {
	v := reflect.Indirect(reflect.ValueOf(dialector))
	return v.Kind() == reflect.Struct && v.Type().Name() == "Dialector" && strings.Contains(v.FieldByName("ServerVersion").String(), "MariaDB")
}

// ProbeSQLite is ProbeMySQL for SQLite. If its BEGIN succeeds, it gives the rollback that must
// follow something to end.
func ProbeSQLite(ctx context.Context, tx gorm.ConnPool) error {
	if _, err := tx.ExecContext(context.WithoutCancel(ctx), "BEGIN"); err == nil {
		return ErrEndedByServer
	}
	return nil
}

// RequireOpen asks the server whether db's transaction is still open, since the failure that ended
// it may have passed no callback. If not, it makes every later statement and the commit fail.
func RequireOpen(db *gorm.DB) error {
	pool, _ := Unwrap(db.Statement.ConnPool)
	var err error
	if refused := Guarded(pool, func() error {
		switch db.Name() {
		case "mysql":
			seen := ConnectorTx(db.Config, pool)
			err = ProbeMySQL(db.Statement.Context, db.Dialector, pool, seen != nil && seen.Failures.Next(nil) != nil)
		case "sqlite":
			err = ProbeSQLite(db.Statement.Context, pool)
		}
		return nil
	}); refused != nil {
		return refused
	}
	if !errors.Is(err, ErrEndedByServer) {
		return err
	}
	if guard := GuardOf(pool); guard != nil {
		guard.Abort(err)
	} else if tx, ok := pool.(gorm.TxCommitter); ok {
		_ = tx.Rollback() // the server has nothing left to undo
	}
	return err
}

// Guarded runs a statement that goes straight to pool, as the plugin's callbacks would: not after
// a known rollback, and with its failure noted.
func Guarded(pool gorm.ConnPool, statement func() error) error {
	guard := GuardOf(pool)
	if guard == nil {
		return statement()
	}
	if err := guard.Verify(); err != nil {
		return err
	}
	return guard.Send(statement)
}
