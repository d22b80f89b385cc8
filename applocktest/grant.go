package applocktest

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/dialect"
	"github.com/gorm-applock/applock/internal/lock"
)

// GrantAll returns a GORM plugin under which applock sends no SQL of its own for a lock, for tests
// on go-sqlmock and its like. Register it before applock's:
//
//	db.Use(applocktest.GrantAll())
//	db.Use(applock.New())
//
// A locked call then sends what db.Transaction would: BEGIN, fn's statements, and COMMIT or ROLLBACK.
// Every name is free, unless a caller on the same pool has it, so never use it outside tests. Model
// locks still look rows up; run under applock.SkipModelLocks to leave that out.
func GrantAll() gorm.Plugin { return grantAll{} }

type grantAll struct{}

func (grantAll) Name() string { return dialect.ReplacerName }

func (grantAll) Initialize(db *gorm.DB) error {
	if db.Plugins[applock.New().Name()] != nil {
		return errors.New("applocktest: register GrantAll before applock")
	}
	return nil
}

func (grantAll) Replace(e engine.Engine) engine.Engine { return granting{Engine: e} }

// granting is an engine that answers by itself. What it does not replace is about rows and savepoints.
type granting struct {
	engine.Engine
	defaults engine.Defaults
}

func (granting) Traits() engine.Traits { return engine.Traits{} }

func (granting) Acquire(_ context.Context, _ engine.Conn, r engine.Request) (engine.Answer, error) {
	if r.Owner == engine.Session {
		return engine.Took(r.Locks[:1]), nil
	} else if r.Limit > 0 {
		return engine.Took(r.Locks[:min(r.Limit, len(r.Locks))]), nil
	}
	return engine.Answer{Code: engine.Granted}, nil
}

func (granting) Held(_ context.Context, _ engine.Conn, granted lock.Lock) (lock.Mode, error) {
	return granted.Mode, nil
}

func (g granting) Begin(ctx context.Context, c engine.Conn, wait time.Duration, begin func() error) (engine.Answer, error) {
	return g.defaults.Begin(ctx, c, wait, begin)
}

func (granting) CurrentReads(context.Context, engine.Conn, sql.IsolationLevel, bool) (func(string) (string, bool), error) {
	return nil, nil
}

func (granting) Fold(key lock.Key) lock.Key                  { return key }
func (granting) Renumber(context.Context, engine.Conn) error { return nil }

func (granting) Batch(context.Context, engine.Conn) (connector.Batch, bool) {
	return connector.Batch{}, false
}

func (granting) CheckPrimary(context.Context, engine.Conn) error       { return nil }
func (granting) CheckOpen(context.Context, engine.Conn, error) error   { return nil }
func (granting) Reset(context.Context, engine.Conn, engine.Ended) bool { return true }
func (g granting) EarlyRelease() (engine.Release, error)               { return g.ReleaseSession, nil }
func (g granting) Sessions() (engine.Sessions, error)                  { return g, nil }
func (granting) EndSession(context.Context, engine.Conn) error         { return nil }

func (granting) RestartSession(context.Context, engine.Conn, time.Duration) error { return nil }

func (granting) CheckSession(context.Context, engine.Conn, lock.Key, time.Duration) (bool, error) {
	return true, nil
}

func (granting) CheckFence(context.Context, engine.Conn, lock.Key, lock.Key) (held, fenced bool, _ error) {
	return true, true, nil
}

func (granting) ReleaseSession(context.Context, engine.Conn, lock.Lock) (bool, error) {
	return true, nil
}

func (granting) Terminate(context.Context, engine.Conn, engine.SessionInfo) (bool, error) {
	return false, nil
}
