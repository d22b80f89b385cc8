// Package write runs one locked GORM statement: it finds the rows, locks their names, checks
// them again, and runs the SQL on those rows alone.
package write

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/schema"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/model"
	"github.com/gorm-applock/applock/internal/txn"
)

// Locker locks the statements of one plugin.
type Locker struct {
	Defaults acquire.Options
	Pools    acquire.Pools
	Models   model.Registry
	// ReportOnly has the types of the models that only report their names. ReportAll stands for all.
	ReportOnly []reflect.Type
	ReportAll  bool

	// narrowed is true for a *model.Model whose writes get conditions from another plugin's callback
	// that does not use their transaction.
	narrowed sync.Map
}

// NewAttempt starts a request on db, which request makes from the options that apply there.
func (l *Locker) NewAttempt(db *gorm.DB, request txn.MakeRequest) (*acquire.Attempt, error) {
	return txn.NewAttempt(&l.Pools, l.Defaults, db, request)
}

// attemptFor is the request of a statement's scopes, and of more locks, which have no principal yet.
func (l *Locker) attemptFor(db *gorm.DB, more []lock.Lock) (*acquire.Attempt, error) {
	return l.NewAttempt(db, func(options acquire.Options, route acquire.Route) (acquire.Request, error) {
		more = slices.Clone(more)
		for i := range more {
			more[i].Principal = options.Principal
		}
		return withScopes(acquire.Request{Options: options}, route, db.Statement, more)
	})
}

// SkipKey is the key of a context under which statements take no model locks.
type SkipKey struct{}

func (l *Locker) declarationFor(stmt *gorm.Statement, kind model.Kind) model.Declaration {
	if kind == model.Exec || stmt.Schema == nil || stmt.Context.Value(SkipKey{}) != nil {
		return model.Declaration{}
	}
	return l.Models.Of(stmt.Schema)
}

func (l *Locker) reportsOnly(s *schema.Schema) bool {
	return l.ReportAll || slices.Contains(l.ReportOnly, s.ModelType)
}

// enforced returns the model whose names a statement must take, if there is one.
func (l *Locker) enforced(stmt *gorm.Statement, d model.Declaration) (*model.Model, error) {
	if (d.Model == nil && d.Err == nil) || l.reportsOnly(stmt.Schema) {
		return nil, nil
	}
	return d.Model, d.Err
}

var errCallbacksChanged = fmt.Errorf("%w: one of GORM's callbacks was removed or replaced after the plugin was registered; register applock last", lock.ErrUnsupported)

// RequireOpen refuses a write whose locks would come too late: GORM moves a callback to the
// end if the one that it was put before is removed.
func (l *Locker) RequireOpen(db *gorm.DB, kind model.Kind) error {
	stmt := db.Statement
	if m, _ := l.enforced(stmt, l.declarationFor(stmt, kind)); statementOf(db) == nil && (m != nil || len(scopesOf(stmt)) > 0) {
		return errCallbacksChanged
	}
	return nil
}

// probeKey is the key of a func(*gorm.DB) that a dry run calls in place of sending its SQL.
type probeKey struct{}

// CheckCallbacks makes a dry run of the callbacks that send a model's writes, which must reach Send.
func CheckCallbacks(db *gorm.DB, record any) error {
	all := db.Callback()
	for _, c := range []struct {
		name string
		get  func(string) gormx.Callback
	}{{"gorm:create", all.Create().Get}, {"gorm:update", all.Update().Get}, {"gorm:delete", all.Delete().Get}} {
		reached := false
		stmt := &gorm.Statement{DB: db, Context: db.Statement.Context}
		if err := stmt.Parse(record); err != nil {
			return err
		}
		dry, zero := gormx.Scratch(stmt), reflect.New(stmt.Schema.ModelType)
		dry.Model, dry.Dest, dry.ReflectValue = zero.Interface(), zero.Interface(), zero.Elem()
		dry.Context = context.WithValue(dry.Context, probeKey{}, func(*gorm.DB) { reached = true })
		if send := c.get(c.name); send != nil {
			send(dry.DB)
		}
		if !reached {
			return fmt.Errorf("%w: %s", errCallbacksChanged, c.name)
		}
	}
	return checkPool(db, record)
}

var (
	errPoolSwapped = fmt.Errorf("%w: another plugin gives each statement a pool that has Commit and Rollback, as sharding plugins do, "+
		"so a write cannot tell whether it is in a transaction; lock with WithAppLock, and declare no AppLocks", lock.ErrUnsupported)
	errProbed = errors.New("applock: a dry run of Check")
)

// checkPool makes a dry run of a delete, up to its SQL, to see the pool that other plugins give it.
func checkPool(db *gorm.DB, record any) (err error) {
	if gormx.InTransaction(db) {
		return nil
	}
	defer func() { _ = recover() }() // a callback may count on a value that only a request's context has
	ctx := context.WithValue(db.Statement.Context, probeKey{}, func(db *gorm.DB) {
		if gormx.InTransaction(db) {
			err = errPoolSwapped
		}
		_ = db.AddError(errProbed) // so that later callbacks do nothing
	})
	db.Session(&gorm.Session{NewDB: true, DryRun: true, SkipHooks: true, SkipDefaultTransaction: true, Context: ctx, Logger: logger.Discard}).Delete(record)
	return err
}
