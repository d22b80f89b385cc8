package model

import (
	"reflect"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
)

// Lookup is the queries for the stored rows that a plan touches.
type Lookup struct {
	model   *Model
	engine  engine.Engine
	queries []query
	// columns has the SQL for each of the model's fields.
	columns []string
	// where is the text of the statement's own conditions.
	where  string
	joined bool
	// perRow has the queries return each row with its key, and not each set of names once.
	perRow bool
	// picks: the conditions may select other rows each time.
	picks bool
	// mayPick: the write could go to the keys that the queries find.
	mayPick bool
	// inexact: the statement may read more rows than the queries find.
	inexact bool
}

// query has no columns in its Head yet.
type query struct {
	engine.Query
	// selected, if the query needs it, is the statement's own select list, with a comma after it.
	selected string
	vars     []any
}

// volatileCall matches a function that has another result each time.
const volatileCall = `\b(random|randomblob|rand|newid|uuid|gen_random_uuid|nextval)\s*\(`

var (
	selectWord = regexp.MustCompile(`(?i)\bselect\b`)
	picksRows  = regexp.MustCompile(`(?is)\bselect\b.*\b(limit|top|fetch|skip\s+locked|readpast|tablesample)\b|` + volatileCall)
	skipsRows  = regexp.MustCompile(`(?i)\b(skip\s+locked|readpast)\b`)
	isVolatile = regexp.MustCompile(`(?i)` + volatileCall)
	ranksRows  = regexp.MustCompile(`(?i)\b(order\s+by|limit|top|fetch)\b`)
	// fromTable finds the first table of a subquery, or a joined one.
	fromTable = regexp.MustCompile(`(?i)\b(?:from|join)\s+(?:` + identifier + `\.)*(` + identifier + `)`)
	// mergesRows matches a select list that makes one result of several rows.
	mergesRows = regexp.MustCompile(`(?i)\bdistinct\b|\b(count|sum|min|max|avg|group_concat)\s*\(`)
	// rowLocking matches a locking clause, or in its first group a string, which may only look like one.
	rowLocking = regexp.MustCompile(`(?i)('[^']*')|\b(for\s+(no\s+key\s+update|update|key\s+share|share)(\s+of\s+` + identifier + `(\s*,\s*` + identifier + `)*)?` +
		`|lock\s+in\s+share\s+mode)(\s+skip\s+locked|\s+nowait)?\b`)
)

// Lookup builds the plan's look-up. A locking read's has the clauses in also too.
func (p *Plan) Lookup(e engine.Engine, also ...string) (Lookup, error) {
	l := Lookup{model: p.model, engine: e, perRow: p.query == nil}
	if p.query != nil {
		keep := l.clausesFor(p.query, p.kind)
		err := l.add(p.query, p.kind, append(keep, also...)...)
		l.mayPick = p.kind != Read && !l.joined && p.model.keysAreNameable()
		text := l.queries[0].With + l.where
		l.picks = l.mayPick && (picksRows.MatchString(text) || readsTable(text, p.stmt.Table))
		l.perRow = l.picks
		return l, err
	}
	for _, keyed := range p.byKey {
		for rows := range slices.Chunk(keyed.rows, e.MaxValues()/len(keyed.fields)) {
			q := gormx.Scratch(p.stmt)
			q.AddClause(clause.Where{Exprs: []clause.Expression{p.model.match(e, q, "", keyedRows{keyed.fields, rows})}})
			if err := l.add(q, p.kind, "WHERE"); err != nil {
				return l, err
			}
			if p.wholeRows {
				l.queries[len(l.queries)-1].selected = "*, "
			}
		}
	}
	return l, nil
}

// readsTable reports whether conditions have a subquery on a table.
func readsTable(where, table string) bool {
	return selectWord.MatchString(where) && slices.ContainsFunc(fromTable.FindAllStringSubmatch(where, -1), func(found []string) bool {
		return strings.EqualFold(unquoted(found[1]), table)
	})
}

// clausesFor names the clauses that decide which rows a statement touches.
func (l *Lookup) clausesFor(stmt *gorm.Statement, kind Kind) []string {
	_, grouped := builtClause(stmt, kind, "GROUP BY").(clause.GroupBy)
	limit, _ := builtClause(stmt, kind, "LIMIT").(clause.Limit)
	if grouped || (limit.Offset <= 0 && (limit.Limit == nil || *limit.Limit < 0)) {
		return []string{"WHERE"}
	}
	if selected := builtClause(stmt, kind, "SELECT"); selected != nil {
		q := gormx.Scratch(stmt)
		selected.Build(q)
		list := q.SQL.String()
		if mergesRows.MatchString(list) && !selectWord.MatchString(list) { // the limit counts results, and not rows
			return []string{"WHERE"}
		}
		l.inexact = strings.Contains(list, "(") || mergesRows.MatchString(list)
		if mayReferToSelectList(stmt.Clauses["ORDER BY"].Expression) {
			return []string{"SELECT", "WHERE", "ORDER BY", "LIMIT"}
		}
	}
	return []string{"WHERE", "ORDER BY", "LIMIT"}
}

// mayReferToSelectList reports whether an ORDER BY has more than columns with their tables.
func mayReferToSelectList(order clause.Expression) bool {
	by, ok := order.(clause.OrderBy)
	return order != nil && (!ok || by.Expression != nil ||
		slices.ContainsFunc(by.Columns, func(c clause.OrderByColumn) bool { return c.Column.Raw || c.Column.Table == "" }))
}

// add builds a query from the tables of a statement, and those very clauses of it.
func (l *Lookup) add(stmt *gorm.Statement, kind Kind, clauses ...string) error {
	q, tables := gormx.ScratchWithClauses(stmt), ""
	with, writes := commonTables(stmt, kind)
	if with != nil && !writes {
		with(q)
		tables = q.SQL.String() + " "
	}
	built := l.build(q, stmt, kind, clauses)
	built.With = tables
	l.queries = append(l.queries, built)
	if writes && l.ReadsOtherRows() {
		return (&Plan{model: l.model, kind: kind}).unsupported("with a WITH clause that writes", "send that write first")
	}
	return q.Error
}

// build is add without the WITH clause. The query's arguments follow those that q has.
func (l *Lookup) build(q, stmt *gorm.Statement, kind Kind, clauses []string) (built query) {
	from := sourceOf(stmt, kind)
	text := func(build func()) string {
		start := q.SQL.Len()
		build()
		return q.SQL.String()[start:]
	}
	if clauses[0] == "SELECT" {
		built.selected, clauses = text(func() { stmt.Clauses["SELECT"].Expression.Build(q) })+", ", clauses[1:]
	}
	built.Head = text(func() {
		for _, table := range from.before {
			gorm.Expr(" ?, ", table).Build(q)
		}
	})
	built.Table = withoutUsing(text(func() { q.WriteQuoted(from.table) }))
	built.Rest = text(func() {
		for _, other := range from.after {
			other.Build(q)
		}
	})
	l.where = strings.TrimRight(text(func() { q.Build(clauses...) }), "; \t\n")
	built.Rest += " " + l.where
	l.joined, built.Of = from.name != "", from.name
	built.vars, l.columns = q.Vars, nil
	for _, f := range l.model.fields {
		l.columns = append(l.columns, from.column(q, f))
	}
	return built
}

// Equal reports whether two look-ups are the same queries.
func (l Lookup) Equal(other Lookup) bool { return reflect.DeepEqual(l.queries, other.queries) }

// Picks reports whether the conditions may select other rows each time, as a LIMIT in a subquery
// does, or a subquery that the write itself changes. Such a write goes to the keys that its check
// has picked and locked.
func (l Lookup) Picks() bool { return l.picks }

// Claims reports whether it picks among the rows that nobody has locked.
func (l Lookup) Claims() bool { return l.picks && skipsRows.MatchString(l.where) }

// Varies reports whether it takes some rows, which may be others each time although no data has changed.
func (l Lookup) Varies() bool {
	return slices.ContainsFunc(l.queries, func(q query) bool {
		text := q.Finish("")
		return skipsRows.MatchString(text) || (isVolatile.MatchString(text) && ranksRows.MatchString(text))
	})
}

// FindsAllRows is false for a limited read whose select list may merge rows, in a way that is not known.
func (l Lookup) FindsAllRows() bool { return !l.inexact }

// WithoutRowLocks returns the look-up with plain reads for its subqueries.
func (l Lookup) WithoutRowLocks() Lookup {
	l.queries = slices.Clone(l.queries)
	for i := range l.queries {
		l.queries[i].Rest = rowLocking.ReplaceAllString(l.queries[i].Rest, "$1")
	}
	return l
}

// PickingBySubquery returns the look-up as one that Picks, if it has a subquery and can be. The
// conditions are then evaluated once, so it does not matter if their result changes.
func (l Lookup) PickingBySubquery() Lookup {
	if l.mayPick && selectWord.MatchString(l.where) {
		l.picks, l.perRow = true, true
	}
	return l
}

// WithoutPicking returns the look-up for when the keys are of no use.
func (l Lookup) WithoutPicking() Lookup {
	l.picks, l.perRow = false, l.perRow && !l.picks
	return l
}

// IsPlainRead reports whether a query is of the model's table alone, with a select list of columns.
// Its look-up then fails only if it would fail itself.
func IsPlainRead(stmt *gorm.Statement) bool {
	list, ok := stmt.Clauses["SELECT"].Expression.(clause.Select)
	return ok && !slices.ContainsFunc(list.Columns, func(c clause.Column) bool { return c.Raw }) && OnOwnTable(stmt) && sourceOf(stmt, Read).name == ""
}

// HasOffset reports whether a query skips its first rows.
func HasOffset(stmt *gorm.Statement) bool {
	limit, _ := stmt.Clauses["LIMIT"].Expression.(clause.Limit)
	return limit.Offset > 0
}

// ReadsOtherRows reports whether a row can stop matching although it does not change.
func (l Lookup) ReadsOtherRows() bool { return l.joined || selectWord.MatchString(l.where) }
