package model

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// IsUpsert reports whether a create can change a stored row.
func IsUpsert(stmt *gorm.Statement) bool {
	c, present := stmt.Clauses["ON CONFLICT"]
	upsert, ok := c.Expression.(clause.OnConflict)
	return present && (!ok || upsert.UpdateAll || len(upsert.DoUpdates) > 0)
}

// planUpsert adds the stored rows that a create updates on a conflict. sent holds the fields that
// the INSERT lists.
func (p *Plan) planUpsert(upsert clause.OnConflict, target []int, unique [][]int, sent map[int]bool) error {
	m := p.model
	p.upsert, p.uniqueKeys = true, unique
	p.otherKey = upsert.OnConstraint != "" || slices.ContainsFunc(upsert.Columns, func(c clause.Column) bool { return m.fieldOfColumn(c.Name) == nil })
	p.Presumed = p.lookUpBy(m.keys)
	switch {
	case target != nil:
		p.lookUpBy(target)
	case p.otherKey || (len(upsert.Columns) == 0 && len(p.Presumed) < len(p.inserted)):
		p.LookUpByEveryKey()
	}
	p.trusted = m.namesAreTrusted()
	if !p.OnPrimaryKeyOnly() {
		p.Presumed, p.trusted = nil, false
	}
	return p.planConflictUpdate(upsert, sent)
}

// lookUpBy adds the stored rows that have the same key as a new one, and returns those new ones.
func (p *Plan) lookUpBy(key []int) []Row {
	rows := slices.DeleteFunc(slices.Clone(p.inserted), func(row Row) bool { return len(key) == 0 || !row.has(key) })
	if len(rows) > 0 && !slices.ContainsFunc(p.byKey, func(k keyedRows) bool { return slices.Equal(k.fields, key) }) {
		p.byKey = append(p.byKey, keyedRows{key, rows})
	}
	return rows
}

// LookUpByEveryKey has an upsert's look-up go by all the unique keys, as MySQL's upsert does.
func (p *Plan) LookUpByEveryKey() {
	for _, key := range p.uniqueKeys {
		p.lookUpBy(key)
	}
	p.Presumed, p.trusted = nil, false
}

// Upsert reports whether the statement inserts rows or else updates them.
func (p *Plan) Upsert() bool { return p.upsert }

// OnPrimaryKeyOnly reports whether an upsert's look-up goes by no other key.
func (p *Plan) OnPrimaryKeyOnly() bool {
	return !p.otherKey && !slices.ContainsFunc(p.byKey, func(k keyedRows) bool { return !slices.Equal(k.fields, p.model.keys) })
}

// planConflictUpdate works out what a stored row may become.
func (p *Plan) planConflictUpdate(upsert clause.OnConflict, sent map[int]bool) (err error) {
	m := p.model
	var copied []int         // from the new row
	fixed := map[int]value{} // given outright
	for _, assignment := range upsert.DoUpdates {
		i := m.column(assignment.Column.Name)
		if !slices.Contains(m.named, i) {
			continue
		}
		if m.column(copiedColumn(assignment.Value)) == i {
			copied = append(copied, i)
		} else if fixed[i], err = p.value(m.fields[i], assignment.Value); err != nil {
			return err
		}
	}
	if upsert.UpdateAll {
		allowed := selectionOf(p.stmt, true, true)
		for _, i := range m.named {
			f := m.fields[i]
			if sent[i] && allowed.allows(f.DBName) && !f.PrimaryKey && (!f.generated() || strings.EqualFold(f.DefaultValue, "null")) {
				copied = append(copied, i)
			}
		}
	}

	// A template of copied fields alone gives a new row's names, which are taken anyway.
	anySource := []Row{make(Row, len(m.fields))}
	sourcesOf := func(Row) []Row { return anySource }
	mixed := slices.ContainsFunc(m.templates, func(t template) bool {
		others := slices.DeleteFunc(slices.Clone(t.fields), func(i int) bool { return slices.Contains(copied, i) })
		return len(others) > 0 && len(others) < len(t.fields)
	})
	if mixed {
		sourcesOf, anySource = p.conflictingRows(copied), distinct(p.inserted, copied)
	}
	updated := func(before Row, sources, otherwise []Row) (changed []Row) {
		if len(sources) == 0 {
			sources = otherwise
		}
		for _, source := range sources {
			row := overlay(before, fixed)
			for _, i := range copied {
				row[i] = source[i]
			}
			changed = append(changed, row)
		}
		return changed
	}
	// A stored row has no source if the collation has matched another spelling of a key.
	p.after = func(before Row) []Row { return updated(before, sourcesOf(before), anySource) }
	if mixed || len(fixed) > 0 {
		for _, row := range p.inserted {
			p.reinserted = append(p.reinserted, updated(row, sourcesOf(row), []Row{row})...)
		}
	}
	return nil
}

var newRowsColumn = regexp.MustCompile(`(?i)^\s*(?:"?excluded"?\.(` + identifier + `)|values\s*\(\s*(` + identifier + `)\s*\))\s*$`)

// copiedColumn returns the column of the new row that an assigned value is, or "".
func copiedColumn(value any) string {
	switch v := value.(type) {
	case clause.Column:
		if v.Table == "excluded" {
			return v.Name
		}
	case clause.Expr:
		if found := newRowsColumn.FindStringSubmatch(v.SQL); found != nil {
			return found[1] + found[2]
		}
	}
	return ""
}

// conflictingRows returns a function that finds the new rows that may update a stored one.
func (p *Plan) conflictingRows(copied []int) func(stored Row) []Row {
	keys, byKey := append([][]int{p.model.keys}, p.uniqueKeys...), map[string][]Row{}
	for _, keyed := range p.byKey {
		keys = append(keys, keyed.fields)
	}
	for n, key := range keys {
		for _, row := range p.inserted {
			if id := strconv.Itoa(n) + row.text(key); len(key) > 0 && row.has(key) {
				byKey[id] = append(byKey[id], row)
			}
		}
	}
	return func(stored Row) (rows []Row) {
		for n, key := range keys {
			rows = append(rows, byKey[strconv.Itoa(n)+stored.text(key)]...)
		}
		return distinct(rows, copied)
	}
}
