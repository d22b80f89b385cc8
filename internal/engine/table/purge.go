package table

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// purgeBatch is how many rows one transaction deletes.
const purgeBatch = 500

// Purge waits for no row, and passes over those that are in use.
func (e *Engine) Purge(ctx context.Context, c engine.Conn, olderThan time.Duration) (purged int64, err error) {
	s := e.on(c, 0)
	cutoff := fmt.Sprintf("used_at <= {seconds} - %d", (olderThan-1)/time.Second+1)
	if olderThan == 0 {
		cutoff = "used_at <= {seconds}"
	}
	inTransaction := func(remove func() (int64, error)) error {
		var rows int64
		err := s.transaction(ctx, func() (err error) {
			rows, err = remove()
			return err
		})
		if err == nil {
			purged += rows
		} else if !s.isContention(err) {
			return err
		}
		return nil
	}
	ended := fmt.Sprintf("%s AND lease <> 0 AND expires_at <= {now} - %d AND %s", isLeaseRow, olderThan.Microseconds(), cutoff)
	err = e.pages(ctx, c, ended, func(rows []row) error {
		for _, r := range rows {
			err := inTransaction(func() (int64, error) {
				if err := s.evict(ctx, r.Key); err != nil {
					return 0, err
				}
				return s.remove(ctx, rowsOf(r.Key), "1 = 1")
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		err = e.pages(ctx, c, unleased+cutoff, func(rows []row) error {
			return inTransaction(func() (int64, error) { return s.remove(ctx, each(rows, func(r row) string { return r.id }), cutoff) })
		})
	}
	return purged, e.explainFailure(err)
}

const unleased = "leased = 0 AND lease = 0 AND id <> '" + floorID + "' AND "

// row has a Key if it is a lease row.
type row struct {
	id string
	lock.Key
}

// pages passes visit the rows that meet a condition, a batch at a time.
func (e *Engine) pages(ctx context.Context, c engine.Conn, condition string, visit func([]row) error) error {
	query := fmt.Sprintf("SELECT id, COALESCE(principal, ''), COALESCE(name, '') FROM {table} WHERE id > ? AND %s ORDER BY id LIMIT %d", condition, purgeBatch)
	for last := ""; ; {
		rows, err := sqltable.Select(ctx, e.apart(c), func(r *row) []any { return []any{&r.id, &r.Principal, &r.Name} }, query, last)
		if err != nil || len(rows) == 0 {
			return err
		} else if err := visit(rows); err != nil {
			return err
		}
		last = rows[len(rows)-1].id
	}
}

// remove deletes those of the rows that are free and meet a condition, and keeps their greatest token.
func (s *statements) remove(ctx context.Context, ids []string, condition string) (int64, error) {
	tokens, err := s.numbers(ctx, s.c, "SELECT id, token FROM {table} {key} WHERE id IN ("+list(ids...)+") AND "+unleased+condition+" {skip}")
	if err != nil || len(tokens) == 0 {
		return 0, err
	}
	if greatest := slices.Max(slices.Collect(maps.Values(tokens))); greatest > 0 {
		if _, err := s.write(ctx, upsert{ids: []string{floorID}}, false); err != nil {
			return 0, err
		}
		if _, err := s.run(ctx, fmt.Sprintf("UPDATE {table} SET token = %d WHERE id = '%s' AND token < %[1]d", greatest, floorID)); err != nil {
			return 0, err
		}
	}
	// MariaDB would scan the table for a condition on the key alone.
	return s.within(ctx, s, 0, "{delete} WHERE leased = 0 AND id IN ("+list(slices.Collect(maps.Keys(tokens))...)+")")
}
