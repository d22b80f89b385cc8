package once

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// claim returns op's stored result or, if there is none, inserts its record without one
// and returns nil. It inserts first because a primary key sees past any snapshot, and
// because a locking read of a missing row would lock other operations' gap.
func (s store) claim(tx *gorm.DB, op Op) ([]byte, error) {
	// Purge may remove the record between the two statements.
	for range 2 {
		inserted, err := s.exec(tx, s.insert, op.key(), op.Resource, op.readableID(), digest(op.Request))
		if err != nil {
			return nil, s.failed(tx, "write", err)
		}
		if inserted > 0 {
			return nil, nil
		}
		if stored, err := s.read(tx, s.current, op); err != nil || stored != nil {
			return stored, err
		}
	}
	return nil, fmt.Errorf("%w: the record of %s can be neither inserted nor read", applock.ErrStaleSnapshot, op.describe())
}

// read returns the result that statement finds for op, or nil.
func (s store) read(db *gorm.DB, statement string, op Op) ([]byte, error) {
	var requestHash, stored []byte
	found, err := s.query(db, statement, []any{op.key()}, func(rows *sql.Rows) error { return rows.Scan(&requestHash, &stored) })
	switch {
	case err != nil:
		return nil, s.failed(db, "read", err)
	case found == 0:
		return nil, nil
	case len(stored) == 0:
		return nil, fmt.Errorf("%w: %s began and has no result: Do is nested in a Do of the same operation, or an earlier fn committed part-way",
			applock.ErrInvalid, op.describe())
	case !bytes.Equal(requestHash, digest(op.Request)):
		return nil, &conflict{op.describe(), requestHash, stored}
	}
	return stored, nil
}

// finish gives a claimed record its result.
func (s store) finish(tx *gorm.DB, op Op, result []byte) error {
	updated, err := s.exec(tx, `UPDATE {table} SET result = ? WHERE op_key = ? AND result IS NULL`, result, op.key())
	if err != nil {
		return s.failed(tx, "write", err)
	}
	if updated == 0 {
		return fmt.Errorf("once: the record of %s was rolled back or deleted while fn ran", op.describe())
	}
	return nil
}

// withdraw removes a claim that no savepoint will undo, so that a caller who goes on to
// commit does not record a failure.
func (s store) withdraw(tx *gorm.DB, op Op) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(tx.Statement.Context), 5*time.Second)
	defer cancel()
	// The caller already has fn's error, and the logger gets this one.
	_, _ = s.exec(tx.WithContext(ctx), `DELETE FROM {table} WHERE op_key = ? AND result IS NULL`, op.key())
}

// failed classifies a statement's error as the plugin does its own, whatever the driver calls it.
func (s store) failed(db *gorm.DB, verb string, err error) error {
	if ended := db.Statement.Context.Err(); ended != nil {
		if !errors.Is(err, ended) {
			err = fmt.Errorf("%w: %w", ended, err)
		}
		err = fmt.Errorf("%w: %w", applock.ErrCanceled, err)
	} else if s.stale != nil && s.stale(err) {
		err = fmt.Errorf("%w: %w", applock.ErrStaleSnapshot, err)
	}
	return fmt.Errorf("once: %s table %s: %w", verb, s.table, err)
}
