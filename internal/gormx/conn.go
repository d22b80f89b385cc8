package gormx

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/lock"
)

// Begin is gorm.DB.Begin without its default timeout, which would roll back under running code.
func Begin(ctx context.Context, pool gorm.ConnPool, opts *sql.TxOptions) (gorm.Tx, error) {
	switch beginner := pool.(type) {
	case gorm.TxBeginner:
		tx, err := beginner.BeginTx(ctx, opts)
		if err != nil {
			return nil, err
		}
		return tx, nil
	case gorm.ConnPoolBeginner:
		begun, err := beginner.BeginTx(ctx, opts)
		if err != nil {
			return nil, err
		}
		begun, _ = Unwrap(begun)
		if tx, ok := begun.(gorm.Tx); ok {
			return tx, nil
		}
	}
	return nil, fmt.Errorf("%w: the pool is a %T, which begins no gorm.Tx", lock.ErrUnsupported, pool)
}

// CheckTx asks database/sql, and not the server, whether tx has ended: every method of an
// ended transaction fails with ErrTxDone, and this one sends nothing.
func CheckTx(tx gorm.Tx) error {
	if err := tx.StmtContext(context.Background(), new(sql.Stmt)).Close(); errors.Is(err, sql.ErrTxDone) {
		return lock.Wrap(lock.ErrNoTransaction, err)
	}
	return nil
}

// Discard closes a connection instead of returning it to the pool.
func Discard(conn *sql.Conn) {
	_ = conn.Raw(func(any) error { return driver.ErrBadConn })
}

// RetryBadConn repeats try while it draws connections that died in the pool, as sql.DB does and
// sql.Conn does not.
func RetryBadConn(db *sql.DB, try func() error) error {
	err := try()
	if !errors.Is(err, driver.ErrBadConn) || db == nil {
		return err
	}
	for range db.Stats().Idle + 1 {
		err = try()
		if !errors.Is(err, driver.ErrBadConn) {
			break
		}
	}
	return err
}

// BeginPinned begins a transaction whose connection stays out of the pool until it is closed.
func BeginPinned(ctx context.Context, db *sql.DB, opts *sql.TxOptions) (conn *sql.Conn, tx *sql.Tx, err error) {
	err = RetryBadConn(db, func() (err error) {
		if conn, err = db.Conn(ctx); err != nil {
			return err
		}
		if tx, err = conn.BeginTx(ctx, opts); err != nil {
			_ = conn.Close()
		}
		return err
	})
	return conn, tx, err
}
