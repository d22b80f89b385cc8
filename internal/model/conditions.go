package model

import (
	"database/sql"
	"maps"
	"reflect"
	"regexp"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/gormx"
)

// planConditions has the plan touch the rows that q, whose clauses are complete, selects.
func (p *Plan) planConditions(q *gorm.Statement) {
	if p.kind != Read && gormx.LacksConditions(q) {
		return
	}
	p.query = q
	required, ok := conjuncts(exprsOf(q))
	if !ok {
		return
	}
	p.keyed, p.Presumed = p.model.givesKey(required), p.pinnedKeys(required)
	if p.Presumed != nil {
		p.trusted = true
	} else if p.kind != Read {
		p.presumeFromRecords()
	}
}

// CountConditions is the number of a statement's conditions so far.
func CountConditions(stmt *gorm.Statement) int { return len(exprsOf(stmt)) }

func exprsOf(stmt *gorm.Statement) []clause.Expression {
	switch where := stmt.Clauses["WHERE"].Expression.(type) {
	case nil:
		return nil
	case clause.Where:
		return where.Exprs
	default:
		return []clause.Expression{where}
	}
}

const or = `(?i)(^|[^a-z_])x?or($|[^a-z0-9_])|\|\|`

var (
	hasOr = regexp.MustCompile(or)
	// mayWiden matches text that could reach past the AND that follows it. GORM brackets only an
	// OR between spaces.
	mayWiden = regexp.MustCompile(or + `|--|/\*|[#;]|\b(order|limit|union|returning)\b`)
)

// conjuncts returns conditions that every touched row meets. It is not ok if an OR
// may let other rows in.
func conjuncts(exprs []clause.Expression) (required []clause.Expression, ok bool) {
	for _, expr := range exprs {
		text, vars := "", []any(nil)
		switch e := expr.(type) {
		case clause.Eq:
			required = append(required, e)
			if isSQL(e.Value) {
				return nil, false
			}
			continue
		case clause.IN:
			required = append(required, e)
			if slices.ContainsFunc(e.Values, isSQL) {
				return nil, false
			}
			continue
		case clause.AndConditions:
			inner, ok := conjuncts(e.Exprs)
			if !ok && len(e.Exprs) == 1 { // it has no brackets
				return nil, false
			}
			required = append(required, inner...)
		case clause.OrConditions:
			if len(e.Exprs) == 1 {
				return nil, false
			}
		case clause.NotConditions:
			if _, ok := conjuncts(e.Exprs); !ok {
				return nil, false
			}
		case clause.Expr:
			text, vars, required = e.SQL, e.Vars, append(required, e)
		case clause.NamedExpr:
			text, vars = e.SQL, e.Vars
		case clause.Neq, clause.Gt, clause.Gte, clause.Lt, clause.Lte, clause.Like:
			vars = []any{reflect.ValueOf(e).FieldByName("Value").Interface()}
		default:
			return nil, false
		}
		if mayWiden.MatchString(text) || slices.ContainsFunc(vars, argumentMayWiden) {
			return nil, false
		}
	}
	return required, true
}

// argumentMayWiden reports whether an argument has SQL with an OR, which GORM writes without brackets.
func argumentMayWiden(argument any) bool {
	switch v := argument.(type) {
	case sql.NamedArg:
		return argumentMayWiden(v.Value)
	case map[string]any:
		return slices.ContainsFunc(slices.Collect(maps.Values(v)), argumentMayWiden)
	case clause.Expression:
		_, ok := conjuncts([]clause.Expression{v})
		return !ok
	default:
		return false
	}
}

// pinnedKeys returns rows with every named field, if trusted keys among the
// required conditions give them all.
func (p *Plan) pinnedKeys(required []clause.Expression) []Row {
	m := p.model
	if !m.namesAreTrusted() {
		return nil
	}
	rows := []Row{make(Row, len(m.fields))}
	// GORM puts the records' own keys last, and they are the narrowest.
	for _, condition := range slices.Backward(required) {
		pins := p.pins(condition)
		if len(pins) == 0 || (len(pins) > 1 && len(rows) > 1) {
			continue
		}
		var narrowed []Row
		for _, row := range rows {
			for _, pin := range pins {
				narrowed = append(narrowed, overlay(row, pin))
			}
		}
		rows = narrowed
		if rows[0].has(m.named) {
			return rows
		}
	}
	return nil
}

var comparesColumn = regexp.MustCompile(`(?i)^\s*(\S+?)(?:\s*=|\s+IN)\s*(?:\(?\?\)?|\d+)\s*$`)

// givesKey reports whether the conditions compare each column of the primary key with values.
func (m *Model) givesKey(required []clause.Expression) bool {
	given := map[int]bool{}
	for _, condition := range required {
		columns, _ := comparison(condition)
		if text, ok := condition.(clause.Expr); ok && !slices.ContainsFunc(text.Vars, isSQL) {
			if found := comparesColumn.FindStringSubmatch(text.SQL); found != nil {
				columns = []clause.Column{{Name: found[1]}}
			}
		}
		for _, column := range columns {
			given[m.column(m.nameOf(column))] = true
		}
	}
	return len(m.keys) > 0 && !slices.ContainsFunc(m.keys, func(i int) bool { return !given[i] })
}

// comparison returns the two sides of a clause.Eq or clause.IN, and nothing for another condition.
func comparison(condition clause.Expression) (columns []clause.Column, values []any) {
	in, _ := condition.(clause.IN)
	if eq, isEq := condition.(clause.Eq); isEq {
		in = clause.IN{Column: eq.Column, Values: []any{eq.Value}}
	}
	switch column := in.Column.(type) {
	case string:
		columns = []clause.Column{{Name: column}}
	case clause.Column:
		columns = []clause.Column{column}
	case []clause.Column:
		columns = column
	}
	return columns, in.Values
}

func (m *Model) nameOf(column clause.Column) string {
	if key := m.schema.PrioritizedPrimaryField; column.Name == clause.PrimaryKey && key != nil {
		return key.DBName
	}
	return column.Name
}

// pins returns the values that an = or IN allows for trusted keys, by field.
func (p *Plan) pins(condition clause.Expression) []map[int]value {
	columns, values := comparison(condition)
	var pins []map[int]value
	for _, given := range values {
		tuple := []any{given}
		if len(columns) > 1 {
			tuple, _ = given.([]any)
		}
		if len(tuple) != len(columns) {
			return nil
		}
		pin := map[int]value{}
		for n, column := range columns {
			if i := p.trustedKey(column); i != noField {
				v, err := p.model.fields[i].value(tuple[n])
				if err != nil || !v.set {
					return nil
				}
				pin[i] = v
			}
		}
		if len(pin) == 0 {
			return nil
		}
		pins = append(pins, pin)
	}
	return pins
}

func (p *Plan) trustedKey(column clause.Column) int {
	name := p.model.nameOf(column)
	if column.Raw || (column.Table != "" && column.Table != clause.CurrentTable && column.Table != p.stmt.Table) {
		return noField
	}
	return slices.IndexFunc(p.model.fields, func(f field) bool { return f.trusted && f.DBName == name })
}

// presumeFromRecords takes the records' word for the named fields if they have
// them all. Save writes every field, so its zeros count.
func (p *Plan) presumeFromRecords() {
	whole := p.kind == Update && slices.Contains(p.stmt.Selects, "*") && reflect.TypeOf(p.stmt.Dest) == reflect.TypeOf(p.stmt.Model)
	rows, err := p.model.rowsOf(p.stmt.Context, p.stmt.Model, always)
	if err == nil && len(p.model.keys) > 0 && !slices.ContainsFunc(rows, func(row Row) bool {
		hasKey := slices.ContainsFunc(p.model.keys, func(i int) bool { return row[i].set })
		return !hasKey || (!whole && !row.has(p.model.named))
	}) {
		p.Presumed = rows
	}
}
