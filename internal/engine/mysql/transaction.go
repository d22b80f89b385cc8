package mysql

import (
	"context"
	"database/sql"
	"errors"
	"reflect"
	"strings"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

func (*Engine) Savepoints() engine.Savepoints {
	return engine.Savepoints{Set: "SAVEPOINT ", RollbackTo: "ROLLBACK TO SAVEPOINT "}
}

// CheckOpen reads no rows, since a statement of another goroutine would break a connection that has rows open.
func (m *Engine) CheckOpen(ctx context.Context, c engine.Conn, failure error) error {
	var probes []string
	if failure != nil && m.Classify(failure) != engine.Other && m.Classify(failure) != engine.Fenced {
		// Without autocommit a new transaction hides the end of the old one. EXP(710) overflows.
		probes = append(probes, "SELECT EXP(710 - 710 * @@autocommit)")
	}
	if isMariaDB(c.Config.Dialector) {
		probes = append(probes, "SELECT EXP(710 - 710 * @@in_transaction)")
	} else { // outside a transaction a savepoint is gone as soon as it is made
		probes = append(probes, "SAVEPOINT applock_probe", "RELEASE SAVEPOINT applock_probe")
	}
	for _, probe := range probes {
		_, err := c.Pool.ExecContext(ctx, probe)
		if err != nil && m.Classify(err) == engine.Transient { // Galera reports a lost conflict at the next statement
			return lock.Wrap(txstate.ErrEndedByServer, err)
		} else if err != nil && ctx.Err() == nil && !errors.Is(err, sql.ErrTxDone) {
			return txstate.ErrEndedByServer
		} else if err != nil {
			return err
		}
	}
	return nil
}

// isMariaDB reads the version that GORM's MySQL driver has asked for, without importing that driver.
func isMariaDB(dialector gorm.Dialector) bool {
	v := reflect.Indirect(reflect.ValueOf(dialector))
	return v.Kind() == reflect.Struct && v.Type().Name() == "Dialector" && strings.Contains(v.FieldByName("ServerVersion").String(), "MariaDB")
}

// Reset finds a connection unfit if it did not hold one of its locks.
func (m *Engine) Reset(ctx context.Context, c engine.Conn, e engine.Ended) bool {
	if !e.Clean() {
		return false
	}
	ctx, cancel := lock.CleanupContext(ctx)
	defer cancel()
	all, err := m.release(ctx, c, e.Keys())
	return all && err == nil
}
