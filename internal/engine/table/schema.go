package table

import (
	"context"
	"fmt"
	"strings"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// columns are those of format 1. No index but the primary key slows a lock down.
var columns = []string{
	"id {id} NOT NULL PRIMARY KEY",
	// writes changes with each write, as a cluster does not replicate one that changes nothing.
	"writes bigint NOT NULL DEFAULT 0",
	// holder is the stamp of the last transaction that locked the row, and used_at when, in Unix seconds.
	"holder bigint NOT NULL DEFAULT 0",
	"used_at bigint NOT NULL DEFAULT 0",
	"leased smallint NOT NULL DEFAULT 0",
	// lease is the ID of a lease that has not been cleared away. The rest is for lease rows, with times in microseconds.
	"lease bigint NOT NULL DEFAULT 0",
	"token bigint NOT NULL DEFAULT 0",
	"taken_at bigint NOT NULL DEFAULT 0",
	"expires_at bigint NOT NULL DEFAULT 0",
	"term bigint NOT NULL DEFAULT 0",
	"revoked smallint NOT NULL DEFAULT 0",
	"principal {text}", "name {text}", "host {text}", "program {text}",
}

func (d *dialect) ddl() []string {
	types := strings.NewReplacer("{id}", d.key, "{text}", d.text)
	return []string{"CREATE TABLE IF NOT EXISTS {table} (\n\t" + types.Replace(strings.Join(columns, ",\n\t")) + "\n)" + d.options}
}

// Script returns the SQL that creates the table.
func Script(dialectName, name string) (string, error) {
	t, d, err := open(dialectName, name)
	if err != nil {
		return "", err
	}
	return t.Script(d.ddl()), nil
}

// Migrate creates the table on db's own pool if it is missing, and checks it.
func Migrate(db *gorm.DB, name string) error {
	t, d, err := open(db.Name(), name)
	if err != nil || db.DryRun {
		return err
	}
	c := &sqltable.Conn{Table: t, Pool: db.Statement.ConnPool, Logger: db.Logger}
	if err := c.Create(db.Statement.Context, d.ddl(), "id"); err != nil {
		return err
	}
	return d.check(db.Statement.Context, c, name)
}

// checkTable refuses a table on which the lock statement would succeed and exclude nobody.
func (e *Engine) checkTable(ctx context.Context, c *sqltable.Conn) error {
	if e.transactional == "" || e.checked.Load() {
		return nil
	}
	err := e.check(ctx, c, e.Name)
	e.checked.Store(err == nil)
	return err
}

func (d *dialect) check(ctx context.Context, c *sqltable.Conn, table string) error {
	if err := c.Probe(ctx, strings.Join(each(columns, func(column string) string { return strings.Fields(column)[0] }), ", ")); err != nil {
		return err
	}
	fit, err := c.HasUniqueKey(ctx, "id")
	if err == nil && fit && d.transactional != "" {
		schema, name := sqltable.Split(table)
		var found []int
		found, err = sqltable.Column[int](ctx, c, d.transactional, schema, name)
		fit = len(found) > 0
	}
	if err == nil && !fit {
		return fmt.Errorf("%w: the lock table %s would exclude nobody; it needs transactions and a primary key on id alone, as LockTableDDL shows", lock.ErrInvalid, table)
	}
	return err
}
