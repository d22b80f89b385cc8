package model

import (
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
)

// A write is restricted to the rows whose names are held. It goes by the fingerprints of the
// templates' fields, so the list grows with the names and not with the rows.

// nullFingerprint stands for NULL. Any other ends in a colon too.
const nullFingerprint = "null:"

// fingerprint is that of a template's fields together.
func (t template) fingerprint(row Row) string {
	var text string
	for _, i := range t.fields {
		text += row[i].fingerprint
	}
	return text
}

// oneOf is the condition that a row gives a template the same stored values as one of rows does.
func (m *Model) oneOf(e engine.Engine, t template, columns []string, rows []Row) clause.Expression {
	var parts []string
	list := make([]string, 0, len(rows))
	for _, i := range t.fields {
		parts = append(parts, "COALESCE("+e.Fingerprint(columns[i], m.fields[i].integer)+", 'null')", "':'")
	}
	for _, row := range rows {
		list = append(list, t.fingerprint(row))
	}
	slices.Sort(list)
	return e.OneOf(parts, slices.Compact(list))
}

// among is the condition that a row has no names but those of rows.
func (m *Model) among(e engine.Engine, columns []string, rows []Row) clause.Expression {
	var all AllOf
	for _, t := range m.templates {
		if len(t.fields) > 0 {
			all = append(all, m.oneOf(e, t, columns, rows))
		}
	}
	return all
}

// Among is the condition that a row has no names but those of rows, which the look-up has found.
func (l Lookup) Among(rows []Row) clause.Expression { return l.model.among(l.engine, l.columns, rows) }

// CountAmong is how many of rows Among(before) lets through.
func (l Lookup) CountAmong(rows, before []Row) int {
	rows = slices.Clone(rows)
	for _, t := range l.model.templates {
		known := map[string]bool{}
		for _, row := range before {
			known[t.fingerprint(row)] = true
		}
		rows = slices.DeleteFunc(rows, func(row Row) bool { return !known[t.fingerprint(row)] })
	}
	return len(rows)
}

// Without is the condition that a row does not have a name of one of rows. It is nil if every row has it.
func (l Lookup) Without(name string, rows []Row) clause.Expression {
	var all AllOf
	for _, t := range l.model.templates {
		having := slices.DeleteFunc(slices.Clone(rows), func(row Row) bool {
			own, ok := t.name(row)
			return !ok || own != name
		})
		if len(having) > 0 && len(t.fields) == 0 {
			return nil
		} else if len(having) > 0 {
			all = append(all, gorm.Expr("NOT ( ? )", l.model.oneOf(l.engine, t, l.columns, having)))
		}
	}
	return all
}

// Keys is the condition that a row is one of those that a look-up that Picks has found.
func (l Lookup) Keys(stmt *gorm.Statement, rows []Row) clause.Expression {
	return AllOf{l.model.match(l.engine, stmt, "", keyedRows{l.model.keys, rows}), l.Among(rows)}
}

// ByKeys returns a plan that finds the rows again by their keys.
func (p *Plan) ByKeys(rows []Row) *Plan {
	m := p.model
	return &Plan{model: m, stmt: p.stmt, kind: p.kind, byKey: []keyedRows{{m.keys, rows}}}
}

// match is the condition that a row has the values of one of the given. table qualifies the columns.
func (m *Model) match(e engine.Engine, stmt *gorm.Statement, table string, keyed keyedRows) clause.Expression {
	var columns []string
	for _, i := range keyed.fields {
		columns = append(columns, stmt.Quote(clause.Column{Table: table, Name: m.fields[i].DBName}))
	}
	tuples := make([][]any, 0, len(keyed.rows))
	for _, row := range distinct(keyed.rows, keyed.fields) {
		tuple := make([]any, len(keyed.fields))
		for n, i := range keyed.fields {
			tuple[n] = row[i].raw
		}
		tuples = append(tuples, tuple)
	}
	if len(tuples) == 0 {
		// Not a constant, which PostgreSQL would fold into an upsert fence's error.
		return gorm.Expr(columns[0] + " <> " + columns[0])
	}
	source := stmt.Quote(stmt.Table)
	if stmt.TableExpr != nil && len(stmt.TableExpr.Vars) == 0 {
		source = stmt.TableExpr.SQL
	}
	return e.Match(source, columns, tuples)
}

// AllOf is a conjunction, of at least one condition, that needs no brackets.
type AllOf []clause.Expression

// Build implements clause.Expression.
func (all AllOf) Build(builder clause.Builder) {
	for i, condition := range all {
		if i > 0 {
			_, _ = builder.WriteString(" AND ")
		}
		condition.Build(builder)
	}
}

// Narrow returns a WHERE clause that also requires condition. The statement's own conditions come
// last, as they may end in a comment, and stay as the dialect would build them.
func Narrow(where clause.Clause, condition clause.Expression, brackets bool) clause.Clause {
	where.Name = "WHERE"
	if where.Expression == nil {
		where.Expression = clause.Where{Exprs: []clause.Expression{condition}}
		return where
	}
	opening, closing := "? AND", ""
	if brackets {
		opening, closing = "? AND (", "\n)"
	}
	where.AfterNameExpression = sequence{where.AfterNameExpression, gorm.Expr(opening, condition)}
	where.AfterExpression = sequence{gorm.Expr(closing), where.AfterExpression}
	return where
}

// NeedsBrackets reports whether an OR in the conditions could escape an AND before them.
func (l Lookup) NeedsBrackets() bool { return hasOr.MatchString(l.where) }

// sequence builds the expressions that are not nil.
type sequence []clause.Expression

func (s sequence) Build(builder clause.Builder) {
	for _, e := range s {
		if e != nil {
			e.Build(builder)
		}
	}
}
