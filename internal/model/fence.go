package model

import (
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

// Fence keeps the statement off every stored row but the given ones, whose names
// are held. The result undoes the change.
func (p *Plan) Fence(stored []Row, e engine.Engine) (undo func()) {
	m, stmt := p.model, p.stmt
	fencer, canFence := e.(engine.UpsertFencer)
	switch {
	case p.upsert && canFence:
		own := stmt.Clauses["ON CONFLICT"]
		held := m.matching(m.all, slices.Concat(stored, p.Presumed))
		stmt.Clauses["ON CONFLICT"] = fencer.FenceUpsert(own, m.qualified(m.keys[0]), held)
		return func() { stmt.Clauses["ON CONFLICT"] = own }
	case p.upsert || p.where == nil || (p.trusted && !p.hasText):
		return func() {}
	case p.trusted:
		return narrow(stmt, m.matching(m.named, stored))
	default:
		return narrow(stmt, m.matching(m.identity, stored))
	}
}

// narrow puts fence around the whole WHERE as it is built, so that it also spans
// an OR and the conditions that GORM has yet to add.
func narrow(stmt *gorm.Statement, fence clause.Expression) (undo func()) {
	c := stmt.Clauses["WHERE"]
	own := c.Builder
	c.Builder = func(c clause.Clause, builder clause.Builder) {
		if c.Name, c.Builder = "WHERE", own; c.Expression == nil {
			c.Expression = fence
		} else {
			c.Expression = pair{fence, " AND (", c.Expression}
		}
		c.Build(builder)
	}
	stmt.Clauses["WHERE"] = c
	return func() {
		if c := stmt.Clauses["WHERE"]; c.Expression == nil {
			delete(stmt.Clauses, "WHERE")
		} else {
			c.Builder = own
			stmt.Clauses["WHERE"] = c
		}
	}
}

// pair joins a condition of the plugin's to the statement's own, in brackets.
type pair struct {
	added clause.Expression
	joint string
	own   clause.Expression
}

func (p pair) Build(builder clause.Builder) {
	p.added.Build(builder)
	write(builder, p.joint)
	p.own.Build(builder)
	write(builder, ")")
}

func whereOf(condition clause.Expression) *clause.Clause {
	return &clause.Clause{Name: "WHERE", Expression: clause.Where{Exprs: []clause.Expression{condition}}}
}

func (m *Model) qualified(field int) clause.Column {
	return clause.Column{Table: clause.CurrentTable, Name: m.fields[field].DBName}
}

// match is the condition that a row equals one of rows in the given fields.
type match struct {
	model  *Model
	fields []int
	rows   []Row
	// inline spells integers out, as SQL Server takes only 2,100 parameters.
	inline bool
}

func (m *Model) matching(fields []int, rows []Row) clause.Expression {
	const manyParameters = 100
	seen := map[string]bool{}
	rows = slices.DeleteFunc(slices.Clone(rows), func(row Row) bool {
		text := row.text(fields)
		repeated := seen[text]
		seen[text] = true
		return repeated
	})
	return match{model: m, fields: fields, rows: rows, inline: len(rows)*len(fields) > manyParameters}
}

func (c match) Build(builder clause.Builder) {
	first := c.model.qualified(c.fields[0])
	switch {
	case len(c.rows) == 0:
		// Not a constant, which PostgreSQL would fold into an upsert fence's error.
		clause.Neq{Column: first, Value: first}.Build(builder)
	case len(c.fields) == 1 && !slices.ContainsFunc(c.rows, func(row Row) bool { return !row.has(c.fields) }):
		in := clause.IN{Column: first}
		for _, row := range c.rows {
			in.Values = append(in.Values, c.operand(row, c.fields[0]))
		}
		in.Build(builder)
	default:
		c.buildAnyOf(builder, c.rows)
	}
}

// buildAnyOf halves the rows, as SQLite limits the depth of an expression.
func (c match) buildAnyOf(builder clause.Builder, rows []Row) {
	write(builder, "(")
	if half := len(rows) / 2; half > 0 {
		c.buildAnyOf(builder, rows[:half])
		write(builder, " OR ")
		c.buildAnyOf(builder, rows[half:])
	} else {
		for n, i := range c.fields {
			if n > 0 {
				write(builder, " AND ")
			}
			clause.Eq{Column: c.model.qualified(i), Value: c.operand(rows[0], i)}.Build(builder)
		}
	}
	write(builder, ")")
}

func (c match) operand(row Row, field int) any {
	if c.inline && row[field].set && c.model.fields[field].integer {
		return clause.Expr{SQL: row[field].segment}
	}
	return row[field].raw
}

// write appends to a statement's SQL, which cannot fail.
func write(builder clause.Builder, text string) { _, _ = builder.WriteString(text) }
