package engine

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// sqlite takes the database's write lock for every name.
type sqlite struct{}

var (
	_ Embedded       = sqlite{}
	_ RollbackProber = sqlite{}
)

func (sqlite) Needed(_, neverGranted []lock.Lock) []lock.Lock { return neverGranted }

func (sqlite) Savepoints() Savepoints { return standardSavepoints }

func (sqlite) InTransaction(ctx context.Context, c Conn, _ Fault) bool {
	return gormx.ProbeSQLite(ctx, c.Pool) == nil
}

func (sqlite) Effective(lock.Mode) lock.Mode { return lock.Exclusive }

// Begin waits as Acquire does, since a DSN can make BEGIN take the write lock.
func (s sqlite) Begin(ctx context.Context, c Conn, wait time.Duration, begin func() error) (Answer, error) {
	return s.whileBusy(ctx, c, Request{Wait: wait}, begin)
}

func (s sqlite) Acquire(ctx context.Context, c Conn, r Request) (_ Answer, err error) {
	defer c.trace(ctx, time.Now(), sqliteLock, nil, &err)
	return s.whileBusy(ctx, c, r, func() error {
		// This opens a write transaction without needing a table, and changes no data.
		_, err := c.Pool.ExecContext(ctx, sqliteLock)
		return err
	})
}

const (
	sqliteLock = "PRAGMA incremental_vacuum(1)"
	// busySlice is how long SQLite's busy handler, which may ignore the context,
	// waits at a time.
	busySlice = 3 * time.Millisecond
)

// whileBusy repeats try while another connection has the write lock.
func (sqlite) whileBusy(ctx context.Context, c Conn, r Request, try func() error) (answer Answer, err error) {
	start, detached := time.Now(), context.WithoutCancel(ctx)
	var before int64
	if err := c.Pool.QueryRowContext(detached, "PRAGMA busy_timeout").Scan(&before); err != nil {
		return Answer{}, err
	}
	setBusyTimeout := func(ms int64) error {
		_, err := c.Pool.ExecContext(detached, "PRAGMA busy_timeout = "+strconv.FormatInt(ms, 10))
		return err
	}
	defer func() { err = errors.Join(err, setBusyTimeout(before)) }()

	// The first try does not wait, which tells a grant at once from one after a wait.
	if err := setBusyTimeout(0); err != nil {
		return Answer{}, err
	}
	if err := try(); !sqliteBusy(err) {
		return Answer{Code: Granted}, err
	}
	if err := setBusyTimeout(busySlice.Milliseconds()); err != nil {
		return Answer{}, err
	}
	for {
		switch {
		case ctx.Err() != nil:
			return Answer{Code: Canceled}, nil
		case r.Wait != lock.Forever && time.Since(start) >= r.Wait:
			return Answer{Code: TimedOut}, nil
		}
		tried := time.Now()
		if err := try(); !sqliteBusy(err) {
			return Answer{Code: GrantedAfterWait}, err
		}
		// SQLite does not wait on behalf of a transaction that has read.
		unspent := busySlice - time.Since(tried)
		if r.Joined && unspent > busySlice/2 {
			return Answer{Code: Invalid, Cause: fmt.Errorf("%w: the transaction read before it locked, and SQLite has another writer; lock first", lock.ErrStaleSnapshot)}, nil
		}
		time.Sleep(unspent)
	}
}

// sqliteBusy goes by SQLite's own message, which every driver passes on.
func sqliteBusy(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "database is locked") || strings.Contains(err.Error(), "database table is locked"))
}

// Recover ends the transaction that some drivers leave open; with the others it fails.
func (sqlite) Recover(c Conn) { _, _ = c.Pool.ExecContext(context.Background(), "ROLLBACK") }

func (sqlite) Classify(err error) Fault {
	switch {
	case sqliteBusy(err):
		return Transient
	case strings.Contains(err.Error(), "integer overflow"):
		return Fenced
	default:
		return Other
	}
}

func (sqlite) CommitRefused(err error) bool { return !strings.Contains(err.Error(), "disk I/O error") }
