package once

import (
	"fmt"
	"regexp"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// Table names a table of operation records, as "name" or "schema.name". Each part is up to
// 48 lower-case ASCII letters, digits and underscores, and does not start with a digit.
type Table string

// DefaultTable is the table of [Do], [Migrate] and [Purge].
const DefaultTable Table = "applock_once"

var tableName = regexp.MustCompile(`^([a-z_][a-z0-9_]{0,47}\.)?[a-z_][a-z0-9_]{0,47}$`)

func (t Table) validate() error {
	if !tableName.MatchString(string(t)) {
		return fmt.Errorf("%w: table %.200q must be name or schema.name, each 1 to 48 of a-z, 0-9 and _, not starting with a digit", applock.ErrInvalid, t)
	}
	return nil
}

func (t Table) split() (schema, name string) {
	if schema, name, qualified := strings.Cut(string(t), "."); qualified {
		return schema, name
	}
	return "", string(t)
}

// DDL returns the statements that [Table.Migrate] runs, for a GORM dialect's name:
// "sqlserver", "postgres", "mysql" or "sqlite". They are safe to repeat.
func (t Table) DDL(dialect string) ([]string, error) {
	s, err := t.storeFor(dialect)
	if err != nil {
		return nil, err
	}
	statements := make([]string, len(s.ddl))
	for i, statement := range s.ddl {
		statements[i] = s.render(statement)
	}
	return statements, nil
}

// Migrate creates [DefaultTable] if it is missing, and checks it. Call it at start-up. See
// [Table.Migrate].
func Migrate(db *gorm.DB) error { return DefaultTable.Migrate(db) }

// Migrate creates the table if it is missing, and checks its columns and its key. It is safe to repeat
// and to run from several replicas at once. If the table exists it needs no right to run
// DDL. db must have the plugin.
func (t Table) Migrate(db *gorm.DB) error {
	s, err := t.storeOn(db)
	if err != nil {
		return err
	}
	if s.ddlCommits && gormx.InTransaction(db) {
		return fmt.Errorf("%w: Migrate would commit the open transaction on %s", applock.ErrUnsupported, db.Name())
	}
	return s.maintain(db, "migrate", func(tx *gorm.DB) error {
		// Even with IF NOT EXISTS, DDL needs its grant and may wait for running operations.
		schema, name := t.split()
		found, err := s.query(tx, s.exists, []any{schema, name}, nil)
		if err != nil {
			return err
		}
		if found == 0 {
			for _, statement := range s.ddl {
				if _, err := s.exec(tx, statement); err != nil {
					return err
				}
			}
		}
		if _, err := s.query(tx, `SELECT op_key, resource, op_id, request_hash, result, created_at FROM {table} WHERE 1 = 0`, nil, nil); err != nil {
			return err
		}
		unique, err := sqltable.HasUniqueKey(tx.Statement.Context, tx.Statement.ConnPool, tx.Name(), schema, name, "op_key")
		if err == nil && !unique {
			return fmt.Errorf("%w: it has no primary key on op_key alone, so an operation could run twice; add one as DDL shows", applock.ErrInvalid)
		}
		return err
	})
}

// maintain runs one step of a job on the table, on the source, one replica at a time.
func (s store) maintain(db *gorm.DB, job string, step func(tx *gorm.DB) error) error {
	err := applock.WithAppLock(db, applock.Name("applock", "once", job, string(s.table)), func(tx *gorm.DB) error {
		if tx.DryRun {
			return nil
		}
		return step(tx)
	}, applock.Timeout(time.Minute), applock.Isolation(s.upkeep))
	if err != nil {
		return fmt.Errorf("once: %s table %s: %w", job, s.table, err)
	}
	return nil
}
