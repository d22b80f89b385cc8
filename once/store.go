package once

import (
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/sqltable"
	"github.com/gorm-applock/applock/internal/txstate"
)

// store runs a dialect's statements on one table. They go straight to the connection, so
// that no scope, condition or resolver of the caller's applies, and are logged without
// their arguments, which hold users' results.
type store struct {
	*dialect
	table Table
}

func (t Table) storeOn(db *gorm.DB) (store, error) {
	if err := gormx.CheckOpen(db); err != nil {
		return store{}, err
	}
	if db.Error != nil {
		return store{}, db.Error
	}
	return t.storeFor(db.Name())
}

func (t Table) storeFor(name string) (store, error) {
	d, known := dialects[name]
	if !known {
		return store{}, fmt.Errorf("%w: dialect %q is not sqlserver, postgres, mysql or sqlite", applock.ErrUnsupported, name)
	}
	return store{dialect: d, table: t}, t.validate()
}

// render fills in a statement's names, and spells its parameters as the driver does.
func (s store) render(statement string) string {
	schema, name := s.table.split()
	if schema != "" {
		schema = s.quote(schema) + "."
	}
	statement = strings.NewReplacer("{table}", schema+s.quote(name), "{schema}", schema, "{name}", s.quote(name),
		"{index}", s.quote(name+"_created_at")).Replace(statement)
	return sqltable.NumberParameters(statement, s.numbered)
}

// exec returns the number of rows that statement changed.
func (s store) exec(db *gorm.DB, statement string, args ...any) (changed int64, err error) {
	statement = s.render(statement)
	defer trace(db, time.Now(), statement, &changed, &err)
	err = txstate.Send(db.Statement.ConnPool, func() error {
		if s.countsInOutput && len(args) > 0 {
			args = append(args, sql.Named("changed", sql.Out{Dest: &changed}))
			_, err := sqltable.ExecDeclared(db.Statement.Context, db.Statement.ConnPool, statement+"; SET @changed = @@ROWCOUNT;", args...)
			return err
		}
		result, err := db.Statement.ConnPool.ExecContext(db.Statement.Context, statement, args...)
		if err == nil {
			changed, err = result.RowsAffected()
		}
		return err
	})
	return changed, err
}

// query calls scan, unless it is nil, for each row, and returns their number.
func (s store) query(db *gorm.DB, statement string, args []any, scan func(*sql.Rows) error) (found int64, err error) {
	statement = s.render(statement)
	defer trace(db, time.Now(), statement, &found, &err)
	err = txstate.Send(db.Statement.ConnPool, func() (err error) {
		rows, err := db.Statement.ConnPool.QueryContext(db.Statement.Context, statement, args...)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, rows.Close()) }()
		for ; rows.Next(); found++ {
			if scan == nil {
				continue
			}
			if err := scan(rows); err != nil {
				return err
			}
		}
		return rows.Err()
	})
	return found, err
}

func trace(db *gorm.DB, began time.Time, statement string, rows *int64, err *error) {
	db.Logger.Trace(db.Statement.Context, began, func() (string, int64) { return statement, *rows }, *err)
}
