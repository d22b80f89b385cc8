package model

import (
	"context"
	"database/sql"
	"maps"
	"slices"
	"sync/atomic"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/gorm-applock/applock/internal/engine"
)

// trackConflictKeys gives the plan a model that has the fields of the keys on which the upsert may
// meet a row. It returns its target, if that is not the primary key, and all the unique keys.
func (p *Plan) trackConflictKeys(upsert clause.OnConflict) (target []int, unique [][]int) {
	m := *p.model
	m.fields, p.model = slices.Clone(m.fields), &m
	track := func(fields []*schema.Field) (key []int) {
		if slices.Contains(fields, nil) { // an expression, or a column that the model lacks
			return nil
		}
		for _, f := range fields {
			key = append(key, m.track(f))
		}
		slices.Sort(key)
		if slices.Equal(key, m.keys) {
			return nil
		}
		return key
	}
	var columns []*schema.Field
	for _, column := range upsert.Columns {
		columns = append(columns, m.fieldOfColumn(column.Name))
	}
	for _, fields := range m.unique.all() {
		if key := track(fields); key != nil {
			unique = append(unique, key)
		}
	}
	return track(columns), unique
}

// taggedKeys are the unique keys that the model's tags declare.
func taggedKeys(s *schema.Schema) (keys [][]*schema.Field) {
	for _, f := range s.Fields {
		if f.Unique && f.DBName != "" {
			keys = append(keys, []*schema.Field{f})
		}
	}
	for _, index := range s.ParseIndexes() {
		var fields []*schema.Field
		for _, option := range index.Fields {
			fields = append(fields, option.Field)
		}
		if index.Class == "UNIQUE" {
			keys = append(keys, fields)
		}
	}
	return keys
}

// uniqueKeys are a model's unique keys, as far as they are known.
type uniqueKeys struct {
	tagged  func() [][]*schema.Field
	learned atomic.Pointer[[][]*schema.Field]
}

func (u *uniqueKeys) all() [][]*schema.Field {
	if learned := u.learned.Load(); learned != nil {
		return slices.Concat(u.tagged(), *learned)
	}
	return u.tagged()
}

// HasOtherUniqueKey reports whether a unique key beside the primary one is known.
func (m *Model) HasOtherUniqueKey() bool {
	return slices.ContainsFunc(m.unique.all(), func(key []*schema.Field) bool { return !slices.Equal(key, m.schema.PrimaryFields) })
}

// LearnUniqueKeys reads them from the server, as a migration may have made some that no tag declares.
func (m *Model) LearnUniqueKeys(ctx context.Context, e engine.RowReader, c engine.Conn, stmt *gorm.Statement) error {
	query, args := e.Upserts().UniqueKeys(m.tableOf(stmt))
	if query == "" {
		return nil
	}
	byIndex := map[string][]*schema.Field{}
	err := c.Query(ctx, query, args, func(rows *sql.Rows) error {
		var index, column string
		err := rows.Scan(&index, &column)
		byIndex[index] = append(byIndex[index], m.fieldOfColumn(column))
		return err
	})
	if learned := slices.Collect(maps.Values(byIndex)); err == nil {
		m.unique.learned.Store(&learned)
	}
	return err
}
