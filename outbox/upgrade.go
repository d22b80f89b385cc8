package outbox

import (
	"context"
	"strings"
)

// UpgradeDDL returns the statements that add what [AddAfter] needs to an older [DefaultTable]. See
// [Table.UpgradeDDL].
func UpgradeDDL(dialect string) ([]string, error) { return DefaultTable.UpgradeDDL(dialect) }

// UpgradeDDL returns the statements with which Migrate adds the column not_before and its index
// to a table that lacks them. Only [AddAfter] needs them. dialect is as for [Table.DDL].
func (t Table) UpgradeDDL(dialect string) ([]string, error) {
	table, err := t.in(dialect)
	if err != nil {
		return nil, err
	}
	return table.RenderAll(dialects[dialect].upgrade), nil
}

// inspect finds out whether the table has been upgraded, so that a relay works on either.
func (s *store) inspect(ctx context.Context) error {
	err := s.Probe(ctx, "not_before")
	if err != nil && !lacksDelays(err) {
		return err
	}
	s.inspected, s.hasDelays = true, err == nil
	words := withoutDelays
	if s.hasDelays {
		words = s.withDelays
	}
	s.Words = strings.NewReplacer(append([]string{"{now}", s.now}, words...)...)
	return nil
}

// lacksDelays reports whether a statement failed because the table has not been upgraded.
func lacksDelays(err error) bool { return strings.Contains(err.Error(), "not_before") }
