// Package write runs one locked GORM statement: it finds the rows, locks their names, checks
// them again, and runs the SQL on those rows alone.
package write

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	"gorm.io/gorm"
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
		dry.Context = context.WithValue(dry.Context, probeKey{}, &reached)
		if send := c.get(c.name); send != nil {
			send(dry.DB)
		}
		if !reached {
			return fmt.Errorf("%w: %s", errCallbacksChanged, c.name)
		}
	}
	return nil
}
