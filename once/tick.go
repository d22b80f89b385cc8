package once

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
)

// Tick runs fn once for one tick of a scheduled job, however many replicas call it. It keeps the
// record in [DefaultTable]. See [Table.Tick].
func Tick(db *gorm.DB, job string, tick time.Time, fn func(ctx context.Context) error, opts ...applock.Option) (ran bool, err error) {
	return DefaultTable.Tick(db, job, tick, fn, opts...)
}

// Tick runs fn under the session lock Name("cron", job), unless this tick of job is recorded. It
// records the tick when fn returns nil. ran says whether fn was called, so check err too.
//
// Every replica must pass the same instant as tick, in any time zone: the scheduled time, or
// the current time rounded to the schedule's unit. Two ticks of one job never run at once.
//
// The other replicas wait, by default until db's context ends, and one takes over if fn fails, its
// process dies or the lock is lost. So fn must be safe to start again, and must stop when ctx ends.
// The tick is recorded under [applock.Fence], and not once ctx has ended.
//
// opts are those of [applock.WithSessionLock], but there is always one slot. db must not be in a
// transaction.
func (t Table) Tick(db *gorm.DB, job string, tick time.Time, fn func(ctx context.Context) error, opts ...applock.Option) (ran bool, err error) {
	s, err := t.open(db)
	switch err := cmp.Or(err, checkCall(fn != nil, opts)); {
	case err != nil:
		return false, err
	case job == "" || tick.IsZero():
		return false, fmt.Errorf("%w: Tick needs a job's name and a time that is not zero", applock.ErrInvalid)
	case gormx.InTransaction(s.db):
		return false, fmt.Errorf("%w: Tick commits its own record, so db must not be in a transaction", applock.ErrInvalid)
	case db.DryRun:
		return true, fn(s.ctx())
	}

	// The format of the record never changes.
	op := Op{Resource: applock.Name("cron", job), ID: tick.UTC().Format(time.RFC3339Nano)}
	// A late replica need not wait for the next tick's run. Only the read under the lock is current.
	if stored, err := s.read(s.peek, op); err != nil || stored != nil {
		return false, err
	}
	opts = slices.Concat([]applock.Option{applock.Timeout(applock.Forever)}, opts, []applock.Option{applock.Exclusive, applock.Slots(1)})
	err = applock.WithSessionLock(db, op.Resource, func(ctx context.Context) error {
		var stored []byte
		err := s.fenced(ctx, func(s store) (err error) {
			stored, err = s.read(s.current, op)
			return err
		})
		if err != nil || stored != nil {
			return err
		}
		ran = true
		if err := fn(ctx); err != nil {
			return err
		}
		return s.fenced(ctx, func(s store) error { return s.recordTick(op) })
	}, opts...)
	return ran, err
}

// fenced runs step in a transaction on the server that has ctx's session lock, while that is held.
func (s store) fenced(ctx context.Context, step func(store) error) error {
	return s.db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
		if err := applock.Fence(tx); err != nil {
			return err
		}
		return step(s.on(tx))
	})
}

func (s store) recordTick(op Op) error {
	switch stored, err := s.claim(op); {
	case err != nil:
		return err
	case stored != nil:
		return fmt.Errorf("%w: another replica recorded %s while fn ran; all must use the same Principal and kind of lock", applock.ErrLockLost, op.describe())
	}
	return s.finish(op, []byte("null"))
}
