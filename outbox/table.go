package outbox

import (
	"fmt"
	"regexp"
	"strings"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// Table names an outbox table, as "name" or "schema.name". Each part is 1 to 63 lower-case
// letters, digits and underscores, and does not start with a digit.
type Table string

// DefaultTable is the table of the package's functions.
const DefaultTable Table = "applock_outbox"

var tableName = regexp.MustCompile(`^([a-z_][a-z0-9_]{0,62}\.)?[a-z_][a-z0-9_]{0,62}$`)

// Migrate creates [DefaultTable] if it is missing, or upgrades it. Call it at start-up. See
// [Table.Migrate].
func Migrate(db *gorm.DB) error { return DefaultTable.Migrate(db) }

// Migrate creates the table if it is missing. It is safe to repeat and to run from several
// processes at once, and sends no DDL if the table is complete. db must not be in a transaction.
//
// If the table lacks the column not_before, Migrate runs [Table.UpgradeDDL]. If it may not alter
// the table, or the table stays busy for 2 s, it warns through GORM's logger and returns nil,
// because only [AddAfter] needs that column.
func (t Table) Migrate(db *gorm.DB) error {
	s, err := t.onSource(db)
	if err != nil {
		return err
	}
	ctx := db.Statement.Context
	probe := func(columns string) error {
		_, err := s.exec(ctx, "SELECT "+columns+" FROM {table} WHERE 1 = 0")
		return err
	}
	if probe(columns) == nil {
		schema, name := t.split()
		// Only a warning, as such a table is sound while Add makes the IDs.
		if unique, err := sqltable.HasUniqueKey(ctx, s.conn, db.Name(), schema, name, "id"); err == nil && !unique {
			db.Logger.Warn(ctx, "outbox: %s has no unique key on id, so Add would take an ID twice; add one as DDL shows", t)
		}
		if probe("not_before") == nil {
			return nil
		}
		// Another process may have won the race to upgrade it.
		if err := s.addDelays(ctx); err != nil && probe("not_before") != nil {
			db.Logger.Warn(ctx, "outbox: AddAfter will fail on %s until Migrate or UpgradeDDL has added its column not_before: %v", t, err)
			return ctx.Err()
		}
		return nil
	}
	// One statement makes the table and its indexes, so whoever loses a race to create it
	// finds it whole.
	_, createErr := s.exec(ctx, s.create)
	switch err := probe(columns); {
	case err == nil:
		return nil
	case createErr != nil:
		return fmt.Errorf("outbox: create %s: %w", t, createErr)
	default:
		return fmt.Errorf("outbox: %s exists, but cannot be read as an outbox table: %w", t, err)
	}
}

// DDL returns the statement that creates [DefaultTable], for "sqlserver", "postgres", "mysql" or
// "sqlite". See [Table.DDL].
func DDL(dialect string) (string, error) { return DefaultTable.DDL(dialect) }

// DDL returns the statement with which Migrate creates the table, for a GORM dialect's name: "sqlserver",
// "postgres", "mysql" or "sqlite".
func (t Table) DDL(dialect string) (string, error) {
	s, err := t.storeFor(dialect)
	if err != nil {
		return "", err
	}
	return s.render(s.create), nil
}

// storeFor returns a store that has no connection yet.
func (t Table) storeFor(name string) (*store, error) {
	if !tableName.MatchString(string(t)) {
		return nil, fmt.Errorf("%w: outbox table %q must be name or schema.name, each 1 to 63 of a-z, 0-9 and _, not starting with a digit", applock.ErrInvalid, t)
	}
	d, ok := dialects[name]
	if !ok {
		return nil, fmt.Errorf("%w: outbox does not know the dialect %q", applock.ErrUnsupported, name)
	}
	open, shut := d.quotes[:1], d.quotes[1:]
	schema, table := t.split()
	if schema != "" {
		schema = open + schema + shut + "."
	}
	return &store{dialect: d, names: strings.NewReplacer("{table}", schema+open+table+shut, "{schema}", schema, "{name}", table, "{now}", d.now)}, nil
}
