package model

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// source is the tables of a statement, as the FROM of a query.
type source struct {
	// before and after are the other tables, around the model's own.
	before []clause.Table
	table  clause.Table
	after  []clause.Expression
	// name is how a query refers to the model's table. It is empty if there is no other, as
	// Statement.Table need not be the one in a hand-written Table("...").
	name string
}

// builtClauses names the clauses that make up the SQL of q. A soft delete is built as an update.
func builtClauses(q *gorm.Statement, kind Kind) []string {
	if _, update := q.Clauses["UPDATE"]; update && kind == Delete {
		return q.DB.Callback().Update().Clauses
	}
	return q.BuildClauses
}

func builtClause(q *gorm.Statement, kind Kind, name string) clause.Expression {
	if !slices.Contains(builtClauses(q, kind), name) {
		return nil
	}
	return q.Clauses[name].Expression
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
	own := slices.IndexFunc(others, func(t clause.Table) bool { return t.Name == clause.CurrentTable || cmp.Or(t.Alias, t.Name) == name })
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

var (
	// firstOfSeveral matches hand-written text that goes on to more tables, and finds the first and its alias.
	firstOfSeveral = regexp.MustCompile(`(?is)^\s*(?:\S+\.)?["` + "`" + `\[]?(\w+)["` + "`" + `\]]?(?:\s+(?:AS\s+)?["` + "`" + `\[]?(\w+)["` + "`" + `\]]?)??\s*` +
		`(?:,|\s(?:(?:INNER|LEFT|RIGHT|CROSS|NATURAL|OUTER)\s+)*(?:JOIN|STRAIGHT_JOIN|USING)\b)`)
	// usingTables matches the USING of a DELETE, and not that of a join.
	usingTables = regexp.MustCompile(`(?i)\sUSING\s+([^(\s]|\(\s*SELECT\b)`)
)

// reference returns the name of the source's table, and whether its text has more tables.
func (s source) reference(q *gorm.Statement) (name string, joined bool) {
	text := s.table.Name
	if text == clause.CurrentTable {
		if text = ""; q.TableExpr != nil {
			text = q.TableExpr.SQL
		}
	} else if !s.table.Raw || s.table.Alias != "" {
		return cmp.Or(s.table.Alias, text), false
	}
	first := firstOfSeveral.FindStringSubmatch(text)
	if first == nil {
		return cmp.Or(s.table.Alias, q.Table), false
	} else if first[1] != q.Schema.Table && strings.Contains(text, q.Schema.Table) {
		return q.Table, true
	}
	return cmp.Or(first[2], first[1]), true
}

// column is a field's column as SQL.
func (s source) column(q *gorm.Statement, f field) string {
	return q.Quote(clause.Column{Table: s.name, Name: f.DBName})
}
