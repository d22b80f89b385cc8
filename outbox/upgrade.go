package outbox

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// The columns that an older table may lack.
const (
	delaysColumn  = "not_before"
	headersColumn = "headers"
)

// laterColumns lists them, oldest first, with the call that needs each.
var laterColumns = []struct{ name, neededBy string }{{delaysColumn, "AddAfter"}, {headersColumn, "Add with headers or tracing"}}

// UpgradeScript returns the SQL that adds a column to a table that lacks it, as text like that of
// [Table.Script]. It cannot be repeated. column is "not_before", which only [AddAfter] needs, or
// "headers", which only [WithHeaders] and tracing need.
func (t Table) UpgradeScript(dialect, column string) (string, error) {
	table, err := t.in(dialect)
	if err != nil {
		return "", err
	}
	statements, known := dialects[dialect].upgrades[column]
	if !known {
		return "", fmt.Errorf("%w: an outbox table is upgraded with the column %s or %s, not %.80q", applock.ErrInvalid, delaysColumn, headersColumn, column)
	}
	return table.Script(statements), nil
}

// UpgradeDDL returns the statements that add what [AddAfter] needs to an older [DefaultTable]. See
// [Table.UpgradeDDL].
func UpgradeDDL(dialect string) ([]string, error) { return DefaultTable.UpgradeDDL(dialect) }

// UpgradeDDL returns the statements of [Table.UpgradeScript] for the column not_before, one by one.
func (t Table) UpgradeDDL(dialect string) ([]string, error) {
	table, err := t.in(dialect)
	if err != nil {
		return nil, err
	}
	return table.RenderAll(dialects[dialect].upgrades[delaysColumn]), nil
}

// upgrade adds the columns that the table lacks, and warns of those that it cannot add.
func (s *store) upgrade(ctx context.Context, t Table) {
	var err error
	for _, column := range laterColumns {
		if s.Probe(ctx, column.name) == nil {
			continue
		}
		if err == nil { // or writers would wait behind a second try
			err = s.Alter(ctx, s.upgrades[column.name])
		}
		// Another process may have won the race to add it.
		if err == nil || s.Probe(ctx, column.name) == nil {
			err = nil
			continue
		}
		s.db.Logger.Warn(ctx, "outbox: %s will fail on %s until it has the column %s, which Migrate or the SQL of UpgradeScript adds: %v", column.neededBy, t, column.name, err)
	}
}

// inspect finds out which columns the table has, so that a relay works on each of its formats.
func (s *store) inspect(ctx context.Context) error {
	has := map[string]bool{}
	for _, column := range laterColumns {
		err := s.Probe(ctx, column.name)
		if err != nil && !lacks(err, column.name) {
			return err
		}
		has[column.name] = err == nil
	}
	if s.knowsNoWait != "" {
		knows, err := sqltable.Column[bool](ctx, s.Conn, s.knowsNoWait)
		if err != nil {
			return err
		}
		s.hasNoWait = slices.Contains(knows, true)
	}
	s.inspected, s.hasDelays = true, has[delaysColumn]
	words, headers := withoutDelays, headersColumn
	if s.hasDelays {
		words = s.withDelays
	}
	if !has[headersColumn] {
		// The column may be added at any moment, and no header may be lost. The server takes the inner
		// name for the table's column if there is one, and else for the NULL around it.
		headers = "(SELECT (SELECT headers FROM {table} i WHERE i.seq = m.seq) FROM (SELECT " + s.noBytes + " AS headers) no_column)"
	}
	s.Words = strings.NewReplacer(append([]string{"{now}", s.now, "{headers}", headers}, words...)...)
	return nil
}

// lacks reports whether a statement failed because the table does not have the column.
func lacks(err error, column string) bool { return err != nil && strings.Contains(err.Error(), column) }
