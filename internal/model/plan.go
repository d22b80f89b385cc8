package model

import (
	"fmt"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock/internal/lock"
)

// Kind is the callback chain that runs a statement.
type Kind uint8

// The kinds.
const (
	Create Kind = iota
	Update
	Delete
	// Exec has no model, and takes only the locks of its scopes.
	Exec
)

// Plan says which rows a statement touches, and what it does to them.
type Plan struct {
	model *Model
	stmt  *gorm.Statement
	// provisional: hooks or belongs-to saves have yet to run and may fill zero fields.
	provisional bool

	inserted []Row
	// after gives what a stored row may become. It is nil if no name changes.
	after func(before Row) []Row
	// where selects the stored rows that are touched. It is nil if none matter.
	where *clause.Clause
	// hasText: where holds SQL text, so nothing proves what it leaves out.
	hasText bool
	upsert  bool
	trusted bool

	// Presumed is what the statement itself says of the stored rows. It is nil if
	// that is too little to name them.
	Presumed []Row
}

// Plan reads a statement before its hooks, if early, or just before its SQL.
func (m *Model) Plan(stmt *gorm.Statement, kind Kind, early bool) (*Plan, error) {
	p := &Plan{model: m, stmt: stmt, provisional: early && m.MayChange(stmt, kind)}
	if len(m.named) == 0 {
		return p, nil
	}
	if stmt.SQL.Len() > 0 {
		return nil, p.unsupported("a write built with Raw", "use Exec with a Lock scope")
	}
	if kind == Create {
		return p, p.planCreate()
	}
	if err := p.planConditions(kind); err != nil || kind == Delete {
		return p, err
	}
	return p, p.planAssignments()
}

// MayChange reports whether hooks or belongs-to saves run before the statement's SQL.
func (m *Model) MayChange(stmt *gorm.Statement, kind Kind) bool {
	s := m.schema
	hooked := [...]bool{Create: s.BeforeSave || s.BeforeCreate, Update: s.BeforeSave || s.BeforeUpdate, Delete: s.BeforeDelete}
	return (hooked[kind] && !stmt.SkipHooks) || (kind != Delete && len(s.Relationships.BelongsTo) > 0)
}

// NeedsRead reports whether the names depend on what the table holds.
func (p *Plan) NeedsRead() bool { return p.where != nil && !p.trusted }

// NamesAreCertain reports whether Presumed gives the names even though the rows are to be read.
func (p *Plan) NamesAreCertain() bool { return p.Presumed != nil && p.model.namesAreTrusted() }

// Guards reports whether each of the rows has an exclusive name, which keeps other writers off it.
func (p *Plan) Guards(rows []Row) bool {
	return !slices.ContainsFunc(rows, func(row Row) bool {
		return !slices.ContainsFunc(p.model.appendLocks(nil, row), func(l lock.Lock) bool { return l.Mode == lock.Exclusive })
	})
}

// Upsert reports whether the statement inserts rows or else updates them.
func (p *Plan) Upsert() bool { return p.upsert }

// Locks returns the names of the statement, given the stored rows that it touches.
// They are sorted and have no principal.
func (p *Plan) Locks(stored []Row) []lock.Lock {
	m := p.model
	locks := m.appendLocks(nil, make(Row, len(m.fields))) // the templates with no fields
	for _, row := range p.inserted {
		locks = m.appendLocks(locks, row)
	}
	for _, row := range stored {
		locks = m.appendLocks(locks, row)
		if p.after != nil {
			for _, changed := range p.after(row) {
				locks = m.appendLocks(locks, changed)
			}
		}
	}
	return lock.Normalize(locks)
}

func (p *Plan) unsupported(what, instead string) error {
	return fmt.Errorf("%w: the lock names of model %s cannot be worked out for %s; %s, or lock with WithAppLocks and write under SkipModelLocks",
		lock.ErrUnsupported, p.model.schema.Name, what, instead)
}

// LocksOfSaved returns the names that are already known of the related records, of m's model, if
// stmt saves that relation.
func (m *Model) LocksOfSaved(stmt *gorm.Statement, kind Kind, relation string, related any) []lock.Lock {
	if !(&Plan{stmt: stmt}).selection(kind == Create, kind == Update).allows(relation) {
		return nil
	}
	rows, _ := m.rowsOf(stmt.Context, related, always) // their own save reports an error
	return m.Locks(rows)
}

// selection says whether Select and Omit let a column through.
type selection struct {
	columns    map[string]bool
	restricted bool
}

func (p *Plan) selection(creating, updating bool) selection {
	columns, restricted := p.stmt.SelectAndOmitColumns(creating, updating)
	return selection{columns, restricted}
}

func (s selection) allows(column string) bool {
	allowed, listed := s.columns[column]
	return allowed || (!listed && !s.restricted)
}
