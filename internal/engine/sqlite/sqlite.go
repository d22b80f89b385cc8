// Package sqlite takes the database's write lock for every name.
package sqlite

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

// Engine implements engine.Engine.
type Engine struct{ engine.Defaults }

func (Engine) Traits() engine.Traits {
	return engine.Traits{Rules: txstate.Rules{RollsBackUnseen: true, Embedded: true}, OneLock: true, VerifyLocksRows: true}
}

func (Engine) Needed(_, neverGranted []lock.Lock) []lock.Lock { return neverGranted }

// CheckOpen sends a BEGIN which, if it succeeds, gives the rollback that must follow something to end.
func (Engine) CheckOpen(ctx context.Context, c engine.Conn, _ error) error {
	if _, err := c.Pool.ExecContext(context.WithoutCancel(ctx), "BEGIN"); err == nil {
		return txstate.ErrEndedByServer
	}
	return nil
}

func (Engine) Held(_ context.Context, _ engine.Conn, granted lock.Lock) (lock.Mode, error) {
	if granted.Mode == lock.NoLock {
		return lock.NoLock, nil
	}
	return lock.Exclusive, nil
}

func (Engine) Sessions() (engine.Sessions, error) {
	return nil, fmt.Errorf("%w: SQLite has no sessions, and so no session locks", lock.ErrUnsupported)
}

func (Engine) Inspect(context.Context, engine.Conn, lock.Key) ([]engine.SessionInfo, error) {
	return nil, nil
}

func (Engine) InspectAll(context.Context, engine.Conn, []lock.Key) ([]engine.SessionInfo, error) {
	return nil, nil
}

// Begin waits as Acquire does, since a DSN can make BEGIN take the write lock.
func (s Engine) Begin(ctx context.Context, c engine.Conn, wait time.Duration, begin func() error) (engine.Answer, error) {
	return s.whileBusy(ctx, c, engine.Request{Wait: wait}, begin)
}

func (s Engine) Acquire(ctx context.Context, c engine.Conn, r engine.Request) (_ engine.Answer, err error) {
	defer c.Trace(ctx, time.Now(), sqliteLock, nil, &err)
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
func (Engine) whileBusy(ctx context.Context, c engine.Conn, r engine.Request, try func() error) (answer engine.Answer, err error) {
	start, detached := time.Now(), context.WithoutCancel(ctx)
	var before int64
	if err := c.Pool.QueryRowContext(detached, "PRAGMA busy_timeout").Scan(&before); err != nil {
		return engine.Answer{}, err
	}
	setBusyTimeout := func(ms int64) error {
		_, err := c.Pool.ExecContext(detached, "PRAGMA busy_timeout = "+strconv.FormatInt(ms, 10))
		return err
	}
	defer func() { err = errors.Join(err, setBusyTimeout(before)) }()

	// The first try does not wait, which tells a grant at once from one after a wait.
	if err := setBusyTimeout(0); err != nil {
		return engine.Answer{}, err
	}
	if err := try(); !sqliteBusy(err) {
		return engine.Answer{Code: engine.Granted}, err
	}
	if err := setBusyTimeout(busySlice.Milliseconds()); err != nil {
		return engine.Answer{}, err
	}
	for {
		switch {
		case ctx.Err() != nil:
			return engine.Answer{Code: engine.Canceled}, nil
		case r.Wait != lock.Forever && time.Since(start) >= r.Wait:
			return engine.Answer{Code: engine.TimedOut}, nil
		}
		tried := time.Now()
		if err := try(); !sqliteBusy(err) {
			return engine.Answer{Code: engine.GrantedAfterWait}, err
		}
		// SQLite does not wait on behalf of a transaction that has read.
		unspent := busySlice - time.Since(tried)
		if r.Joined && unspent > busySlice/2 {
			return engine.Answer{Code: engine.Invalid, Cause: fmt.Errorf("%w: the transaction read before it locked, and SQLite has another writer; lock first", lock.ErrStaleSnapshot)}, nil
		}
		time.Sleep(unspent)
	}
}

// sqliteBusy goes by SQLite's own message, which every driver passes on.
func sqliteBusy(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "database is locked") || strings.Contains(err.Error(), "database table is locked"))
}

// Reset keeps every connection, as closing one may lose an in-memory database.
func (Engine) Reset(_ context.Context, c engine.Conn, e engine.Ended) bool {
	if e.Failed { // some drivers leave the transaction open; with the others this fails
		_, _ = c.Pool.ExecContext(context.Background(), "ROLLBACK")
	}
	return true
}

func (Engine) Classify(err error) engine.Fault {
	switch {
	case sqliteBusy(err):
		return engine.Transient
	case strings.Contains(err.Error(), "integer overflow"):
		return engine.Fenced
	default:
		return engine.Other
	}
}

func (Engine) CommitRefused(err error) bool { return !strings.Contains(err.Error(), "disk I/O error") }

func (Engine) Survey(ctx context.Context, c engine.Conn) ([]engine.Finding, error) {
	var version, journal string
	err := c.Row(ctx, "SELECT sqlite_version(), journal_mode FROM pragma_journal_mode", &version, &journal)
	return []engine.Finding{
		{Topic: "server", Value: "SQLite " + version},
		engine.Finding{Topic: "journal", Value: journal}.Advise(journal != "wal", "Use WAL, so that readers do not wait for a lock's holder."),
	}, err
}
