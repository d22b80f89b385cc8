package model

import (
	"maps"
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
}

// query has no columns in its Head yet.
type query struct {
	engine.Query
	// selected is a list that the statement's ORDER BY may refer to, with a comma after it.
	selected string
	vars     []any
}

var (
	selectWord = regexp.MustCompile(`(?i)\bselect\b`)
	picksRows  = regexp.MustCompile(`(?is)\bselect\b.*\b(limit|top|fetch|skip\s+locked|readpast|tablesample)\b|\b(random|randomblob|rand|newid|uuid|gen_random_uuid|nextval)\s*\(`)
)

// Lookup builds the plan's look-up. A locking read's has the clauses in also too.
func (p *Plan) Lookup(e engine.Engine, also ...string) (Lookup, error) {
	l := Lookup{model: p.model, engine: e, perRow: p.query == nil}
	if p.query != nil {
		err := l.add(p.query, p.kind, also)
		l.picks = p.kind != Read && !l.joined && p.model.keysAreNameable() && picksRows.MatchString(l.where)
		l.perRow = l.picks
		return l, err
	}
	for _, keyed := range p.byKey {
		for rows := range slices.Chunk(keyed.rows, e.MaxValues()/len(keyed.fields)) {
			q := gormx.Scratch(p.stmt)
			q.AddClause(clause.Where{Exprs: []clause.Expression{p.model.match(e, q, "", keyedRows{keyed.fields, rows})}})
			if err := l.add(q, p.kind, nil); err != nil {
				return l, err
			}
		}
	}
	return l, nil
}

// add builds a query from the very clauses of a statement.
func (l *Lookup) add(stmt *gorm.Statement, kind Kind, also []string) error {
	q, from := gormx.Scratch(stmt), sourceOf(stmt, kind)
	maps.Copy(q.Clauses, stmt.Clauses)
	text := func(build func()) string {
		start := q.SQL.Len()
		build()
		return q.SQL.String()[start:]
	}
	var built query
	_, grouped := builtClause(stmt, kind, "GROUP BY").(clause.GroupBy)
	limit, _ := builtClause(stmt, kind, "LIMIT").(clause.Limit)
	clauses := []string{"WHERE"}
	if !grouped && (limit.Offset > 0 || (limit.Limit != nil && *limit.Limit >= 0)) {
		clauses = append(clauses, "ORDER BY", "LIMIT")
		if selected := builtClause(stmt, kind, "SELECT"); mayHaveAlias(selected) && stmt.Clauses["ORDER BY"].Expression != nil {
			built.selected = text(func() { selected.Build(q) }) + ", "
		}
	}
	built.Head = text(func() {
		for _, table := range from.before {
			gorm.Expr(" ?, ", table).Build(q)
		}
	})
	built.Table = usingTables.ReplaceAllString(text(func() { q.WriteQuoted(from.table) }), ", $1")
	built.Rest = text(func() {
		for _, other := range from.after {
			other.Build(q)
		}
	})
	l.where = strings.TrimRight(text(func() { q.Build(append(clauses, also...)...) }), "; \t\n")
	built.Rest += " " + l.where
	if l.joined = from.name != ""; l.joined {
		built.Of = q.Quote(from.name)
	}
	built.vars = q.Vars
	l.queries, l.columns = append(l.queries, built), nil
	for _, f := range l.model.fields {
		l.columns = append(l.columns, from.column(q, f))
	}
	return q.Error
}

// mayHaveAlias reports whether a select list has text of the user's.
func mayHaveAlias(selected clause.Expression) bool {
	list, ok := selected.(clause.Select)
	return selected != nil && (!ok || list.Expression != nil || slices.ContainsFunc(list.Columns, func(c clause.Column) bool { return c.Raw }))
}

// Equal reports whether two look-ups are the same queries.
func (l Lookup) Equal(other Lookup) bool { return reflect.DeepEqual(l.queries, other.queries) }

// Picks reports whether the conditions may select other rows each time, as a LIMIT in a subquery
// does. Such a write goes to the keys that its check has picked and locked.
func (l Lookup) Picks() bool { return l.picks }

// WithoutPicking returns the look-up for when the keys are of no use.
func (l Lookup) WithoutPicking() Lookup {
	l.picks, l.perRow = false, l.perRow && !l.picks
	return l
}

// HasOffset reports whether a query skips its first rows.
func HasOffset(stmt *gorm.Statement) bool {
	limit, _ := stmt.Clauses["LIMIT"].Expression.(clause.Limit)
	return limit.Offset > 0
}

// ReadsOtherRows reports whether a row can stop matching although it does not change.
func (l Lookup) ReadsOtherRows() bool { return l.joined || selectWord.MatchString(l.where) }
