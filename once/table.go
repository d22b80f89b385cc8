package once

import (
	"database/sql"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// Table names a table of operation records, as "name" or "schema.name". Each part is up to
// 48 lower-case ASCII letters, digits and underscores, and does not start with a digit.
//
// With dbresolver, all statements go to the source that db writes to, because a record must be in
// your transaction. A resolver for this table is ignored. The columns are:
//
//   - op_key, the primary key: the SHA-256 of the resource, a NUL and the ID;
//   - resource and op_id: readable copies, with U+FFFD for NUL and invalid UTF-8;
//   - request_hash: the SHA-256 of the request;
//   - result: the JSON, or a zero byte and the bytes of a [Codec]. It is NULL while fn runs. It is
//     not encrypted, but is kept out of GORM's log;
//   - created_at: when the operation began, in UTC by the database's clock.
type Table string

// DefaultTable is the table of [Do], [Migrate] and [Purge].
const DefaultTable Table = "applock_once"

// maxTableName leaves room for the suffix of the index's name.
const maxTableName = 48

// Script returns the SQL that creates the table, as text for a migration file of goose or a tool
// like it. dialect is a GORM dialect's name: "sqlserver", "postgres", "mysql" or "sqlite". Each
// statement ends with a semicolon, has none inside, and is safe to repeat.
func (t Table) Script(dialect string) (string, error) {
	table, err := sqltable.New(dialect, string(t), maxTableName)
	if err != nil {
		return "", err
	}
	return table.Script(dialects[dialect].ddl), nil
}

// DDL returns the statements of [Table.Script] one by one. [Table.Migrate] runs the same.
func (t Table) DDL(dialect string) ([]string, error) {
	table, err := sqltable.New(dialect, string(t), maxTableName)
	if err != nil {
		return nil, err
	}
	return table.RenderAll(dialects[dialect].ddl), nil
}

// Migrate creates [DefaultTable] if it is missing, and checks it. Call it at start-up. See
// [Table.Migrate].
func Migrate(db *gorm.DB) error { return DefaultTable.Migrate(db) }

// Migrate creates the table if it is missing, and checks its columns and its key. It is safe to repeat
// and to run from several replicas at once. If the table exists it needs no right to run
// DDL. db must have the plugin.
//
// On MySQL, where DDL commits, db must not be in a transaction.
func (t Table) Migrate(db *gorm.DB) error {
	s, err := t.open(db)
	if err != nil {
		return err
	}
	if s.ddlCommits && gormx.InTransaction(s.db) {
		return fmt.Errorf("%w: Migrate would commit the open transaction on %s", applock.ErrUnsupported, db.Name())
	}
	return s.maintain(db, "migrate", func(s store) error {
		if err := s.Create(s.ctx(), s.ddl, "op_key, resource, op_id, request_hash, result, created_at"); err != nil {
			return err
		}
		unique, err := s.HasUniqueKey(s.ctx(), "op_key")
		if err == nil && !unique {
			return fmt.Errorf("%w: it has no primary key on op_key alone, so an operation could run twice; add one as DDL shows", applock.ErrInvalid)
		}
		return err
	})
}

// maintain runs one step of a job on the table, on the source, one replica at a time.
func (s store) maintain(db *gorm.DB, job string, step func(store) error) error {
	level, err := s.upkeepLevel()
	if err == nil {
		err = applock.WithAppLock(db, applock.Name("applock", "once", job, string(s.table)), func(tx *gorm.DB) error {
			if tx.DryRun {
				return nil
			}
			return step(s.on(tx))
		}, applock.Timeout(time.Minute), applock.Isolation(level))
	}
	if err != nil {
		return fmt.Errorf("once: %s table %s: %w", job, s.table, err)
	}
	return nil
}

// upkeepLevel is the dialect's upkeep, unless the level cannot be set: in an open transaction, which
// any earlier read has left behind on a session without autocommit.
func (s store) upkeepLevel() (sql.IsolationLevel, error) {
	if s.db.DryRun || gormx.InTransaction(s.db) {
		return sql.LevelDefault, nil
	}
	if on, err := s.Autocommit(s.ctx()); err != nil || !on {
		return sql.LevelDefault, err
	}
	return s.upkeep, nil
}
