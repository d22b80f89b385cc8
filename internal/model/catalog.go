package model

import (
	"context"
	"database/sql"
	"regexp"
	"strconv"
	"strings"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
)

// Catalog runs a read of the database's catalog, on a connection that sees a statement's table.
type Catalog func(read func(context.Context, engine.RowReader, engine.Conn) error) error

// column is what the database says of a column. A migration may differ from the model's tags.
type column struct {
	// found is false if the catalog does not list the table, as for a temporary one on MySQL.
	found    bool
	dataType string
	// byDefault is SQL, or empty if there is no default.
	byDefault string
}

// tableOf is the statement's table, with its schema if the model has one.
func (m *Model) tableOf(stmt *gorm.Statement) string {
	if strings.HasSuffix(m.schema.Table, "."+stmt.Table) {
		return m.schema.Table
	}
	return stmt.Table
}

// columnOf asks the database about the statement's table, once, and only if a name depends on the answer.
func (p *Plan) columnOf(f field) (column, error) {
	table := p.model.tableOf(p.stmt)
	if known, ok := p.model.columns.Load(table); ok {
		return known.(map[string]column)[strings.ToLower(f.DBName)], nil
	} else if p.unlisted {
		return column{}, nil
	}
	columns := map[string]column{}
	err := p.catalog(func(ctx context.Context, e engine.RowReader, c engine.Conn) error {
		query, args := e.Columns(table)
		return c.Query(ctx, query, args, func(rows *sql.Rows) error {
			var name, dataType, byDefault sql.NullString
			err := rows.Scan(&name, &dataType, &byDefault)
			columns[strings.ToLower(name.String)] = column{true, strings.ToLower(dataType.String), byDefault.String}
			return err
		})
	})
	p.unlisted = len(columns) == 0
	if err == nil && !p.unlisted {
		p.model.columns.Store(table, columns)
	}
	return columns[strings.ToLower(f.DBName)], err
}

// constant matches a default that is NULL, an integer or a string, in the brackets and casts that servers add.
var constant = regexp.MustCompile(`(?i)^\(*(?:(null)|(-?\d+)|N?'([^'\\]*)'|"([^"]*)")(?:::[\w ."]+(?:\(\d+\))?)?\)*$`)

// constantDefault returns the value of a column's default, which is nil for NULL. It is not ok for an expression.
func (c column) constantDefault() (_ any, ok bool) {
	found := constant.FindStringSubmatch(c.byDefault)
	if found == nil || found[1] != "" {
		return nil, found != nil || c.byDefault == ""
	}
	return found[2] + found[3] + found[4], true
}

// leftOut returns what the table will hold for a field of a name, if an INSERT does not list its
// column. It is not ok if the database will compute that.
func (p *Plan) leftOut(f field) (given any, ok bool, err error) {
	if f.AutoIncrement || (f.PrimaryKey && f.generated()) {
		return nil, true, nil
	}
	c, err := p.columnOf(f)
	given, ok = c.constantDefault()
	switch {
	case ok && c.found:
		return given, true, err
	case f.DefaultValueInterface != nil:
		return f.DefaultValueInterface, true, err
	default: // a computed key is new, and so needs no lock
		return nil, f.PrimaryKey || (!c.found && (!f.generated() || strings.EqualFold(f.DefaultValue, "null"))), err
	}
}

var (
	uuidText    = regexp.MustCompile(`^\{?([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})\}?$`)
	uuidType    = regexp.MustCompile(`^(uuid|uniqueidentifier)$`)
	integerType = regexp.MustCompile(`^(tiny|small|medium|big)?int[248]?$`)
)

// respelled returns the other spelling that columns of some types give a text. types is nil if there is none.
func respelled(text string) (other string, types *regexp.Regexp) {
	if found := uuidText.FindStringSubmatch(strings.ToLower(text)); found != nil {
		other, types = strings.Join(found[1:], "-"), uuidType
	} else if number, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64); err == nil {
		other, types = strconv.FormatInt(number, 10), integerType
	}
	if other == text {
		return text, nil
	}
	return other, types
}

// asStored spells the text of a name as the column will give it back.
func (p *Plan) asStored(f field, v value) (value, error) {
	if f.integer || !v.set || f.GORMDataType == "bytes" {
		return v, nil
	}
	other, types := respelled(v.segment)
	if types == nil {
		return v, nil
	}
	c, err := p.columnOf(f)
	if types.MatchString(c.dataType) {
		v.segment, v.id = other, other
	}
	return v, err
}
