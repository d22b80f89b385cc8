package gormx

import (
	"context"
	"database/sql"
	"sync"

	"gorm.io/gorm"
)

// Serialize has a statement in a transaction hold mu while it is sent, until restore.
func Serialize(stmt *gorm.Statement, mu *sync.Mutex) (restore func()) {
	tx, ok := stmt.ConnPool.(gorm.Tx)
	if _, already := tx.(*serialTx); already || !ok { // another plugin may run a statement inside one
		return func() {}
	}
	serial := &serialTx{tx, mu}
	stmt.ConnPool = serial
	return func() {
		if stmt.ConnPool == serial {
			stmt.ConnPool = tx
		}
	}
}

type serialTx struct {
	gorm.Tx
	mu *sync.Mutex
}

func (s *serialTx) Wrapped() gorm.ConnPool { return s.Tx }

func (s *serialTx) GetDBConn() (*sql.DB, error) { return dbOf(s.Tx) }

func (s *serialTx) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.Tx.ExecContext(ctx, query, args...)
}

func (s *serialTx) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.Tx.QueryContext(ctx, query, args...)
}

func dbOf(tx gorm.Tx) (*sql.DB, error) {
	return (&gorm.DB{Config: &gorm.Config{}, Statement: &gorm.Statement{ConnPool: tx}}).DB()
}
