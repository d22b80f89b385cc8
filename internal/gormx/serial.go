package gormx

import (
	"context"
	"database/sql"

	"gorm.io/gorm"
)

// Serialize sends a statement in a transaction through its guard, until restore.
func Serialize(stmt *gorm.Statement, guard Guard) (restore func()) {
	tx, ok := stmt.ConnPool.(gorm.Tx)
	if _, already := tx.(*serialTx); already || !ok { // another plugin may run a statement inside one
		return func() {}
	}
	serial := &serialTx{tx, guard}
	stmt.ConnPool = serial
	return func() {
		if stmt.ConnPool == serial {
			stmt.ConnPool = tx
		}
	}
}

type serialTx struct {
	gorm.Tx
	guard Guard
}

func (s *serialTx) Wrapped() gorm.ConnPool { return s.Tx }

func (s *serialTx) GetDBConn() (*sql.DB, error) { return dbOf(s.Tx) }

func (s *serialTx) ExecContext(ctx context.Context, query string, args ...any) (result sql.Result, err error) {
	err = s.guard.Send(func() (err error) {
		result, err = s.Tx.ExecContext(ctx, query, args...)
		return err
	})
	return result, err
}

func (s *serialTx) QueryContext(ctx context.Context, query string, args ...any) (rows *sql.Rows, err error) {
	err = s.guard.Send(func() (err error) {
		rows, err = s.Tx.QueryContext(ctx, query, args...)
		return err
	})
	return rows, err
}

func dbOf(tx gorm.Tx) (*sql.DB, error) {
	return (&gorm.DB{Config: &gorm.Config{}, Statement: &gorm.Statement{ConnPool: tx}}).DB()
}
