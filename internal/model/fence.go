package model

import (
	"database/sql/driver"
	"fmt"
	"slices"
	"strconv"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
)

// Fence has an upsert fail on any stored row but those with the names of the given or the new
// rows. The result undoes the change.
func (p *Plan) Fence(e engine.Engine, stored []Row) (undo func()) {
	m, stmt := p.model, p.stmt
	merge := e.Upserts().IsMerge()
	if merge && (len(m.keys) == 0 || m.namesAreTrusted()) { // it meets only rows with the new rows' names
		return func() {}
	}
	var held clause.Expression
	if p.trusted && slices.ContainsFunc(m.named, func(i int) bool { return !m.fields[i].integer }) {
		held = m.match(e, stmt, stmt.Table, keyedRows{m.named, p.Presumed})
	} else {
		var columns []string
		for _, f := range m.fields {
			columns = append(columns, stmt.Quote(clause.Column{Table: stmt.Table, Name: f.DBName}))
		}
		if p.trusted {
			stored = nil
		}
		held = m.among(e, columns, slices.Concat(stored, m.withFingerprints(slices.Concat(p.inserted, p.reinserted, p.afterAll(stored)))))
	}
	fence := func(c clause.Clause) clause.Clause {
		// GORM turns an UpdateAll with nothing to update into DO NOTHING.
		if upsert, ok := c.Expression.(clause.OnConflict); ok && len(upsert.DoUpdates) > 0 {
			c.Expression, p.fenced = e.Upserts().FenceUpsert(upsert, clause.Column{Table: stmt.Table, Name: m.fields[0].DBName}, held), true
		}
		return c
	}
	if merge {
		return gormx.RewriteOnConflict(stmt, fence)
	}
	return gormx.OnClause(stmt, "ON CONFLICT", fence)
}

// AmongOrFail is Among for a write whose conditions read other rows. Those can change before the write
// and change back after it, so only the write itself can tell whether Among leaves out a row. If it
// does, the write fails before it has changed any.
func (l Lookup) AmongOrFail(stmt *gorm.Statement, kind Kind, rows []Row) clause.Expression {
	aliases := make([]string, len(l.columns))
	for i := range aliases {
		aliases[i] = alias(i)
	}
	// MySQL lets a write read its own table only in a derived table that it cannot merge. A WHERE
	// in place of the CASE could be applied before the rows are locked.
	noOthers := gorm.Expr("(SELECT n FROM (SELECT COALESCE(MAX(n), 0) AS n FROM (SELECT CASE WHEN ? THEN 0 ELSE 1 END AS n "+
		"FROM ( ? ) AS applock_rows) AS applock_marked) AS applock_others) = 0",
		l.model.among(l.engine, aliases, rows), matchingRows{l, stmt, kind})
	// A server guesses that <> lets most rows through, so the plan stays that of the statement.
	return gorm.Expr("CASE WHEN ? THEN CASE WHEN ? THEN 1 ELSE 0 END END <> 0", l.engine.Upserts().Fence(noOthers), l.Among(rows))
}

// matchingRows is the look-up as a subquery of its own statement. It selects the fields of the names.
// It locks the rows, as one that did not match at the check could otherwise move before the write reaches it.
type matchingRows struct {
	lookup Lookup
	stmt   *gorm.Statement
	kind   Kind
}

// Build implements clause.Expression.
func (r matchingRows) Build(builder clause.Builder) {
	l, q := r.lookup, gormx.ScratchWithClauses(r.stmt)
	q.Vars = r.stmt.Vars
	built := l.build(q, r.stmt, r.kind, l.clausesFor(r.stmt, r.kind))
	r.stmt.Vars = built.vars
	built.Head = "SELECT " + l.aliased(l.model.named) + " FROM " + built.Head
	_, _ = builder.WriteString(l.engine.Select(built.Query, engine.ForUpdate))
}

// FencedByKey reports whether the upsert that was sent has failed on any row that it had not found.
func (p *Plan) FencedByKey(k NewKeys) bool {
	return p.fenced && slices.Contains(p.model.named, p.model.column(k.key.DBName))
}

// afterAll is what the stored rows may become, as one statement may meet a row twice.
func (p *Plan) afterAll(stored []Row) (rows []Row) {
	for _, row := range stored {
		rows = append(rows, p.after(row)...)
	}
	return rows
}

// withFingerprints gives values that were not read the fingerprints that they have if the table
// stores them as they are. A wrong one matches no row.
func (m *Model) withFingerprints(rows []Row) []Row {
	all := make([]Row, len(rows))
	for n, row := range rows {
		all[n] = slices.Clone(row)
		for _, i := range m.named {
			if v := &all[n][i]; v.fingerprint == "" {
				v.fingerprint = m.fields[i].expectedFingerprint(*v)
			}
		}
	}
	return all
}

func (f field) expectedFingerprint(v value) string {
	if !v.set {
		return nullFingerprint
	} else if f.integer {
		return v.segment + ":"
	}
	sent, _ := driver.DefaultParameterConverter.ConvertValue(v.raw)
	if number, ok := sent.(int64); ok {
		sent = strconv.FormatInt(number, 10)
	}
	return fmt.Sprintf("%x:", sent)
}
