package once

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// claim returns op's stored result or, if there is none, inserts its record without one
// and returns nil. It inserts first because a primary key sees past any snapshot, and
// because a locking read of a missing row would lock other operations' gap.
func (s store) claim(op Op) ([]byte, error) {
	// Purge may remove the record between the two statements.
	for range 2 {
		inserted, err := s.Exec(s.ctx(), s.insert, op.key(), op.Resource, op.readableID(), digest(op.Request))
		if err != nil {
			return nil, s.failed("write", err)
		}
		if inserted > 0 {
			return nil, nil
		}
		if stored, err := s.read(s.current, op); err != nil || stored != nil {
			return stored, err
		}
	}
	return nil, fmt.Errorf("%w: the record of %s can be neither inserted nor read", applock.ErrStaleSnapshot, op.describe())
}

// read returns the result that statement finds for op, or nil.
func (s store) read(statement string, op Op) ([]byte, error) {
	type record struct{ requestHash, result []byte }
	found, err := sqltable.Select(s.ctx(), s.Conn, func(r *record) []any { return []any{&r.requestHash, &r.result} }, statement, op.key())
	switch {
	case err != nil:
		return nil, s.failed("read", err)
	case len(found) == 0:
		return nil, nil
	case len(found[0].result) == 0:
		return nil, fmt.Errorf("%w: %s began and has no result: Do is nested in a Do of the same operation, or an earlier fn committed part-way",
			applock.ErrInvalid, op.describe())
	case !bytes.Equal(found[0].requestHash, digest(op.Request)):
		return nil, &conflict{op.describe(), found[0].requestHash, found[0].result}
	}
	return found[0].result, nil
}

// finish gives a claimed record its result.
func (s store) finish(op Op, result []byte) error {
	updated, err := s.Exec(s.ctx(), `UPDATE {table} SET result = ? WHERE op_key = ? AND result IS NULL`, result, op.key())
	if err != nil {
		return s.failed("write", err)
	}
	if updated == 0 {
		return fmt.Errorf("once: the record of %s was rolled back or deleted while fn ran", op.describe())
	}
	return nil
}

// withdraw removes a claim that no savepoint will undo, so that a caller who goes on to
// commit does not record a failure.
func (s store) withdraw(op Op) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(s.ctx()), 5*time.Second)
	defer cancel()
	// The caller already has fn's error, and the logger gets this one.
	_, _ = s.Exec(ctx, `DELETE FROM {table} WHERE op_key = ? AND result IS NULL`, op.key())
}
