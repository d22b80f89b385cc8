package outbox

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/sqltable"
)

// Table names an outbox table, as "name" or "schema.name". Each part is 1 to 63 lower-case
// letters, digits and underscores, and does not start with a digit.
//
// The outbox's statements bypass GORM's callbacks and SQL log, and with dbresolver go to the
// source. On SQL Server the indexes have ALLOW_PAGE_LOCKS = OFF, because a relay can skip a locked
// row but not a locked page.
//
// The format is stable. Times are Unix milliseconds by the database's clock. The columns are:
//
//   - seq, the primary key, which orders a key's messages;
//   - id, which is unique, and msg_key: UTF-8 in binary columns;
//   - topic, payload, and headers, which is a JSON object or NULL;
//   - created_at: when the message was added, or when its delay ends;
//   - due_at: when it may next be claimed, or NULL if it is delivered or dead;
//   - delivered_at: 0 until it is delivered;
//   - lease: the latest claim's random token, negative for a retry after a crash, and NULL once the
//     result is recorded;
//   - not_before: the end of the delay until a relay sees it pass, and otherwise 0;
//   - attempts and last_error: the number of failures, and the first 1,000 bytes of the last.
type Table string

// DefaultTable is the table of the package's functions.
const DefaultTable Table = "applock_outbox"

func (t Table) in(dialect string) (*sqltable.Table, error) {
	const maxLength = 63
	return sqltable.New(dialect, string(t), maxLength)
}

// Migrate creates [DefaultTable] if it is missing, or upgrades it. Call it at start-up. See
// [Table.Migrate].
func Migrate(db *gorm.DB) error { return DefaultTable.Migrate(db) }

// Migrate creates the table if it is missing. It is safe to repeat and to run from several
// processes at once, and sends no DDL if the table is complete. db must not be in a transaction.
//
// If the table lacks a column of [Table.UpgradeScript], Migrate adds it. If it may not alter the
// table, or the table stays busy for 2 s, it warns through GORM's logger and returns nil, because
// only [AddAfter] and [WithHeaders] need those columns.
//
// To alter the table, the user must own it on PostgreSQL. It needs SELECT, ALTER, CREATE and INSERT
// on MySQL, and SELECT, ALTER and UPDATE on SQL Server.
func (t Table) Migrate(db *gorm.DB) error {
	s, err := t.onSource(db)
	if err != nil {
		return err
	}
	ctx := db.Statement.Context
	if err := s.Create(ctx, []string{s.create}, columns); err != nil {
		return fmt.Errorf("outbox: migrate %s: %w", t, err)
	}
	// Only a warning, as such a table is sound while Add makes the IDs.
	if unique, err := s.HasUniqueKey(ctx, "id"); err == nil && !unique {
		db.Logger.Warn(ctx, "outbox: %s has no unique key on id, so Add would take an ID twice; add one as DDL shows", t)
	}
	s.upgrade(ctx, t)
	return ctx.Err()
}

// Script returns the SQL that creates the table, as text for a migration file of goose or a tool
// like it. dialect is a GORM dialect's name: "sqlserver", "postgres", "mysql" or "sqlite". Each
// statement ends with a semicolon, has none inside, and is safe to repeat.
func (t Table) Script(dialect string) (string, error) {
	table, err := t.in(dialect)
	if err != nil {
		return "", err
	}
	return table.Script([]string{dialects[dialect].create}), nil
}

// DDL returns the statement that creates [DefaultTable]. See [Table.DDL].
func DDL(dialect string) (string, error) { return DefaultTable.DDL(dialect) }

// DDL returns the one statement of [Table.Script], without its semicolon.
func (t Table) DDL(dialect string) (string, error) {
	table, err := t.in(dialect)
	if err != nil {
		return "", err
	}
	return table.Render(dialects[dialect].create), nil
}
