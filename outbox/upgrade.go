package outbox

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/gorm-applock/applock/internal/gormx"
)

// UpgradeDDL returns the statements that add what [AddAfter] needs to an older [DefaultTable]. See
// [Table.UpgradeDDL].
func UpgradeDDL(dialect string) ([]string, error) { return DefaultTable.UpgradeDDL(dialect) }

// UpgradeDDL returns the statements with which Migrate adds the column not_before and its index
// to a table that lacks them. Only [AddAfter] needs them. dialect is as for [Table.DDL].
func (t Table) UpgradeDDL(dialect string) ([]string, error) {
	s, err := t.storeFor(dialect)
	if err != nil {
		return nil, err
	}
	statements := make([]string, len(s.upgrade))
	for i, statement := range s.upgrade {
		statements[i] = s.render(statement)
	}
	return statements, nil
}

// addDelays upgrades the table. It waits only briefly for open transactions, as every later
// writer waits behind it.
func (s *store) addDelays(ctx context.Context) (err error) {
	pool, _ := gormx.Unwrap(s.conn)
	// A transaction that ctx ended would return its connection with the changed setting.
	tx, err := gormx.Begin(context.WithoutCancel(ctx), pool, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	run := func(ctx context.Context, statements ...string) error {
		for _, statement := range slices.DeleteFunc(statements, func(s string) bool { return s == "" }) {
			if _, err := tx.ExecContext(ctx, s.render(statement)); err != nil {
				return err
			}
		}
		return nil
	}
	err = run(ctx, append([]string{s.limitWait}, s.upgrade...)...)
	if err = errors.Join(err, run(context.WithoutCancel(ctx), s.restoreWait)); err != nil {
		return err
	}
	return tx.Commit()
}

// inspect finds out whether the table has been upgraded, so that a relay works on either. It names
// the column, because PostgreSQL refuses a prepared SELECT * after the table has gained one.
func (s *store) inspect(ctx context.Context) error {
	_, err := s.exec(ctx, "SELECT not_before FROM {table} WHERE 1 = 0")
	if err != nil && !lacksDelays(err) {
		return err
	}
	s.inspected, s.hasDelays = true, err == nil
	return nil
}

// lacksDelays reports whether a statement failed because the table has not been upgraded.
func lacksDelays(err error) bool { return strings.Contains(err.Error(), "not_before") }
