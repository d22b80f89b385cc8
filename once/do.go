package once

import (
	"cmp"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/txn"
)

// Do runs fn at most once for op, and returns its result to every duplicate. It locks op.Resource
// and looks for op's record in [DefaultTable]. If there is one, it returns the stored result with
// replayed set. Otherwise it runs fn as [applock.WithAppLock] does, and stores the result in the
// same transaction. An error or a panic stores nothing, so the next call runs fn again. After
// [applock.ErrCommitUnknown], call Do again to learn what happened.
//
// The result is stored as JSON. The first caller also gets it decoded from JSON, so all callers get
// equal values. If encoding or decoding fails, everything rolls back. [DoWith] takes another encoding.
//
// If db is in a transaction, the record commits with it. With GORM's DisableNestedTransaction
// nothing undoes a failed call's writes, so you must roll back. A Mode other than Exclusive is
// [applock.ErrInvalid]; add other names, in any mode, with [applock.Also]. So is Do inside Do of the
// same operation.
//
// If fn commits, as DDL does on MySQL, a record can be left without a result. That operation then
// returns [applock.ErrInvalid] until the record is deleted or purged.
func Do[T any](db *gorm.DB, op Op, fn func(tx *gorm.DB) (T, error), opts ...applock.Option) (result T, replayed bool, err error) {
	return DoIn(db, DefaultTable, op, fn, opts...)
}

// DoIn runs fn at most once for op, as [Do] does, and keeps the record in table.
func DoIn[T any](db *gorm.DB, table Table, op Op, fn func(tx *gorm.DB) (T, error), opts ...applock.Option) (result T, replayed bool, err error) {
	return DoWith(db, table, op, Codec[T]{}, fn, opts...)
}

// DoWith runs fn at most once for op, as [DoIn] does, and stores the result with codec.
func DoWith[T any](db *gorm.DB, table Table, op Op, codec Codec[T], fn func(tx *gorm.DB) (T, error), opts ...applock.Option) (result T, replayed bool, err error) {
	s, err := table.open(db)
	if err = cmp.Or(err, op.validate(), codec.validate(), checkCall(fn != nil, opts)); err != nil {
		return result, false, err
	}

	joined := gormx.InTransaction(s.db)
	if joined && !db.DryRun {
		if err := txn.RequireOpen(s.db); err != nil {
			return result, false, s.failed("write", err)
		}
	}
	noSavepoint := joined && db.DisableNestedTransaction
	err = applock.WithAppLock(db, op.Resource, func(tx *gorm.DB) (err error) {
		if tx.DryRun {
			result, err = fn(tx)
			return err
		}
		s := s.on(tx)
		stored, err := s.claim(op)
		if err != nil {
			return err
		}
		if replayed = stored != nil; replayed {
			result, err = codec.decode(op, stored)
			return err
		}

		finished := false
		defer func() {
			if !finished && noSavepoint {
				s.withdraw(op)
			}
		}()
		value, err := fn(tx)
		if err != nil {
			return err
		}
		if stored, err = codec.encode(op, value); err != nil {
			return err
		}
		if result, err = codec.decode(op, stored); err != nil {
			return err
		}
		err = s.finish(op, stored)
		finished = err == nil
		return err
	}, opts...)
	if err != nil {
		var zero T
		return zero, false, err
	}
	return result, replayed, nil
}

// Peek returns the committed result of op in table, without taking the lock or waiting for its
// holder. A different op.Request is [ErrConflict]. An operation that is not found may be running,
// so only [Do] can decide to run it. db must not be in a transaction.
//
// On MySQL it reads at the connection's isolation level, so do not use READ UNCOMMITTED.
func Peek[T any](db *gorm.DB, table Table, op Op) (result T, found bool, err error) {
	return PeekWith(db, table, op, Codec[T]{})
}

// PeekWith is [Peek] for a result that [DoWith] stored with codec.
func PeekWith[T any](db *gorm.DB, table Table, op Op, codec Codec[T]) (result T, found bool, err error) {
	s, err := table.open(db)
	if err = cmp.Or(err, op.validate(), codec.validate()); err != nil || db.DryRun {
		return result, false, err
	}
	if gormx.InTransaction(s.db) {
		return result, false, fmt.Errorf("%w: Peek would read the open transaction's snapshot; use Do there", applock.ErrUnsupported)
	}
	stored, err := s.read(s.peek, op)
	if err != nil || stored == nil {
		return result, false, err
	}
	result, err = codec.decode(op, stored)
	return result, err == nil, err
}

func checkCall(hasFunc bool, opts []applock.Option) error {
	if !hasFunc {
		return fmt.Errorf("%w: fn is nil", applock.ErrInvalid)
	}
	for _, opt := range opts {
		if mode, ok := opt.(applock.Mode); ok && mode != applock.Exclusive {
			return fmt.Errorf("%w: once locks its resource exclusively, and the options ask for %s", applock.ErrInvalid, mode)
		}
	}
	return nil
}
