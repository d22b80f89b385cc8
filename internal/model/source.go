package model

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/gormx"
)

// source is the tables of a statement, as the FROM of a query.
type source struct {
	// before and after are the other tables, around the model's own.
	before []clause.Table
	table  clause.Table
	after  []clause.Expression
	// name is the SQL by which a query refers to the model's table. It is empty if there is no other.
	name string
}

// BuiltClauses names the clauses that make up the SQL of q. A soft delete is built as an update.
func BuiltClauses(q *gorm.Statement, kind Kind) []string {
	if _, update := q.Clauses["UPDATE"]; update && kind == Delete {
		return q.DB.Callback().Update().Clauses
	}
	return q.BuildClauses
}

func builtClause(q *gorm.Statement, kind Kind, name string) clause.Expression {
	if !slices.Contains(BuiltClauses(q, kind), name) {
		return nil
	}
	return q.Clauses[name].Expression
}

var (
	startsWithWith = regexp.MustCompile(`(?is)^(?:\s|/\*.*?\*/)*with\b`)
	nestedWrite    = regexp.MustCompile(`(?i)\(\s*(?:insert|update|delete|merge)\b|\)\s*(?:insert|update|delete|merge)\b`)
)

// commonTables returns what builds a write's WITH clause, if it has one, and whether that writes too.
// GORM has no such clause: plugins add one to those that are built, or put it before the verb.
func commonTables(stmt *gorm.Statement, kind Kind) (build func(*gorm.Statement), writes bool) {
	names := BuiltClauses(stmt, kind)
	verb := slices.IndexFunc(names, func(name string) bool { return name == "UPDATE" || name == "DELETE" })
	if verb < 0 || (verb == 0 && stmt.Clauses[names[0]].BeforeExpression == nil) {
		return nil, false
	}
	build = func(q *gorm.Statement) {
		q.Build(names[:verb]...)
		sequence{stmt.Clauses[names[verb]].BeforeExpression}.Build(q)
	}
	q := gormx.ScratchWithClauses(stmt)
	build(q)
	if !startsWithWith.MatchString(q.SQL.String()) {
		return nil, false
	}
	return build, nestedWrite.MatchString(q.SQL.String())
}

func sourceOf(q *gorm.Statement, kind Kind) source {
	s := source{table: clause.Table{Name: clause.CurrentTable}}
	update, isUpdate := builtClause(q, kind, "UPDATE").(clause.Update)
	if update.Table.Name != "" {
		s.table = update.Table
	}
	name, joined := s.reference(q)
	from, _ := builtClause(q, kind, "FROM").(clause.From)
	others := from.Tables
	own := slices.IndexFunc(others, func(t clause.Table) bool {
		return t.Name == clause.CurrentTable || cmp.Or(t.Alias, t.Name) == unquoted(name)
	})
	if own < 0 && !isUpdate && len(others) > 0 { // only an update has a table outside its FROM
		own = 0
	}
	if own >= 0 {
		s.before, s.table, others = others[:own], others[own], others[own+1:]
		name, joined = s.reference(q)
	}
	for _, table := range others {
		s.after = append(s.after, gorm.Expr(", ?", table))
	}
	for _, join := range from.Joins {
		s.after = append(s.after, gorm.Expr(" ?", join))
	}
	if using := builtClause(q, kind, "USING"); using != nil {
		s.after = append(s.after, gorm.Expr(", ?", using))
	}
	if joined || len(s.before)+len(s.after) > 0 {
		s.name = name
	}
	return s
}

const identifier = `(?:"[^"]+"|` + "`[^`]+`" + `|\[[^\]]+\]|[\pL\pN_$#]+)`

var (
	inBrackets     = regexp.MustCompile(`\([^()]*\)`)
	tableSeparator = regexp.MustCompile(`(?i),|\s(?:STRAIGHT_JOIN|JOIN|USING)\b`)
	// tableAndAlias finds a table, without its schema, and an alias or else the keyword after it.
	tableAndAlias = regexp.MustCompile(`(?i)^\s*(?:ONLY\s+)?(?:` + identifier + `\.)*(` + identifier + `)` +
		`(?:\s+(?:(?:ON|INNER|LEFT|RIGHT|FULL|CROSS|NATURAL|WITH|USE|FORCE|IGNORE|PARTITION|INDEXED|NOT|TABLESAMPLE)\b|(?:AS\s+)?(` + identifier + `)))?`)
	joinOrUsing = regexp.MustCompile(`(?i)\s(?:STRAIGHT_JOIN|JOIN|USING)\b`)
)

func unquoted(name string) string { return strings.Trim(name, "`\"[]") }

// withoutBrackets puts a name of the same length in the place of whatever is in brackets.
func withoutBrackets(text string) string {
	for inBrackets.MatchString(text) {
		text = inBrackets.ReplaceAllStringFunc(text, func(inner string) string { return " " + strings.Repeat("_", len(inner)-2) + " " })
	}
	return text
}

// cutUsing splits the tables of a DELETE at its USING. The USING of a join comes after its JOIN.
func cutUsing(tables string) (targets, others string, found bool) {
	at := joinOrUsing.FindStringIndex(withoutBrackets(tables))
	if at == nil || !strings.EqualFold(tables[at[0]+1:at[1]], "USING") {
		return tables, "", false
	}
	return tables[:at[0]+1], tables[at[1]:], true
}

// withoutUsing makes the tables of a DELETE fit for a query. MySQL repeats the targets after USING.
func withoutUsing(tables string) string {
	targets, others, found := cutUsing(tables)
	if !found {
		return tables
	}
	target := unquoted(tablesIn(targets)[0].reference)
	if target != "" && slices.ContainsFunc(tablesIn(others), func(t listedTable) bool { return unquoted(t.reference) == target }) {
		return others
	}
	return targets + "," + others
}

// listedTable is a table's name, and the SQL that refers to it. Both are empty if its text is not understood.
type listedTable struct{ name, reference string }

// tablesIn reads a list of tables and joins. It returns at least one.
func tablesIn(text string) (tables []listedTable) {
	for _, part := range tableSeparator.Split(withoutBrackets(text), -1) {
		var table listedTable
		if found := tableAndAlias.FindStringSubmatch(part); found != nil {
			table = listedTable{unquoted(found[1]), cmp.Or(found[2], found[1])}
		}
		tables = append(tables, table)
	}
	return tables
}

// reference returns the SQL that refers to the model's table, and whether the source's text has more
// tables. It reads that text, as Statement.Table knows only some ways to write an alias.
func (s source) reference(q *gorm.Statement) (name string, joined bool) {
	if s.table == (clause.Table{Name: clause.CurrentTable}) && q.TableExpr == nil {
		return q.Quote(q.Table[strings.LastIndexByte(q.Table, '.')+1:]), false
	}
	scratch := gormx.Scratch(q)
	scratch.WriteQuoted(s.table)
	targets, _, using := cutUsing(scratch.SQL.String())
	own := q.Schema.Table[strings.LastIndexByte(q.Schema.Table, '.')+1:]
	tables := tablesIn(targets)
	at := max(slices.IndexFunc(tables, func(t listedTable) bool { return strings.EqualFold(t.name, own) }), 0)
	return cmp.Or(tables[at].reference, q.Quote(q.Table)), using || len(tables) > 1
}

// column is a field's column as SQL.
func (s source) column(q *gorm.Statement, f field) string {
	if s.name == "" {
		return q.Quote(f.DBName)
	}
	return s.name + "." + q.Quote(f.DBName)
}

// OnOwnTable reports whether a statement goes to its model's table, and not to another with the same columns.
func OnOwnTable(stmt *gorm.Statement) bool {
	if stmt.TableExpr != nil {
		return stmt.TableExpr.SQL == stmt.Quote(stmt.Schema.Table)
	}
	return stmt.Table == stmt.Schema.Table
}
