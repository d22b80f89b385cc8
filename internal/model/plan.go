package model

import (
	"fmt"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// Kind is the callback chain that runs a statement.
type Kind uint8

// The kinds.
const (
	Create Kind = iota
	Update
	Delete
	// Read is a query with clause.Locking.
	Read
	// Exec has no model, and takes only the locks of its scopes.
	Exec
)

func (k Kind) String() string {
	return [...]string{"create", "update", "delete", "locking read", "Exec"}[k]
}

// Plan says which rows a statement touches, and what it does to them.
type Plan struct {
	model *Model
	stmt  *gorm.Statement
	kind  Kind
	// catalog is needed only for a write. unlisted says that it does not have the table.
	catalog  Catalog
	unlisted bool
	// provisional: hooks or other callbacks have yet to run and may fill zero fields.
	provisional bool

	inserted []Row
	// reinserted is what the inserted rows become if an upsert meets them, or stored rows with their names.
	reinserted []Row
	// after gives what a stored row may become. It is nil if no name changes.
	after func(before Row) []Row
	// The stored rows that matter, if any, are those that the clauses of query select, or else
	// those in byKey.
	query *gorm.Statement
	byKey []keyedRows
	// trusted: Presumed gives the names without a look at the table.
	trusted bool
	// keyed: the conditions give the whole primary key.
	keyed  bool
	upsert bool
	fenced bool
	// uniqueKeys are all those on which an upsert may meet a row, but the primary key.
	uniqueKeys [][]int
	// otherKey: the upsert names a key whose fields are not known.
	otherKey bool
	// wholeRows has a look-up by key read every column.
	wholeRows bool
	// postponed: all names are taken right before the SQL.
	postponed bool

	// Presumed is what the statement itself says of the stored rows. It is nil if
	// that is too little to name them.
	Presumed []Row
	// Incomplete says that a field of a name is zero, and may yet be set.
	Incomplete bool
}

// keyedRows picks out stored rows by the values of some fields.
type keyedRows struct {
	fields []int
	rows   []Row
}

// PlanEarly reads a write before its hooks. What it finds is a guess.
func (m *Model) PlanEarly(stmt *gorm.Statement, kind Kind, catalog Catalog) (*Plan, error) {
	mayChange := m.MayChange(stmt, kind)
	p := &Plan{model: m, stmt: stmt, kind: kind, catalog: catalog, provisional: mayChange || kind == Create}
	if !m.HasFields() {
		return p, nil
	}
	if err := m.CheckForm(stmt, kind); err != nil {
		return nil, err
	}
	switch kind {
	case Create:
		if err := p.planCreate(); err != nil || !p.Incomplete || mayChange {
			return p, err
		}
		// Only another plugin can set the field. With no hook to wait for, one request will do.
		return p.Postponed(), nil
	case Update:
		p.planConditions(gormx.PreviewUpdate(stmt))
		return p, p.planAssignments()
	default:
		p.planConditions(gormx.PreviewDelete(stmt))
		return p, nil
	}
}

// Plan reads a create right before its SQL, and any other statement as its WHERE is built.
func (m *Model) Plan(stmt *gorm.Statement, kind Kind, catalog Catalog) (*Plan, error) {
	p := &Plan{model: m, stmt: stmt, kind: kind, catalog: catalog}
	if !m.HasFields() {
		return p, nil
	}
	if kind == Create {
		if !stmt.Unscoped {
			for _, c := range m.schema.CreateClauses { // they may set a field
				stmt.AddClause(c)
			}
		}
		return p, p.planCreate()
	}
	p.planConditions(stmt)
	if _, assigns := stmt.Clauses["SET"]; assigns && kind != Read { // as a soft delete does
		return p, p.planAssignments()
	}
	return p, nil
}

// HasFields reports whether the names depend on the rows.
func (m *Model) HasFields() bool { return len(m.named) > 0 }

// CheckForm refuses a write whose SQL is not built from its clauses.
func (m *Model) CheckForm(stmt *gorm.Statement, kind Kind) error {
	if stmt.SQL.Len() > 0 && m.HasFields() {
		return (&Plan{model: m, kind: kind}).unsupported("built with Raw", "use Exec with a Lock scope")
	}
	return nil
}

// HasHooks reports whether hooks run before the statement's SQL.
func (m *Model) HasHooks(stmt *gorm.Statement, kind Kind) bool {
	s := m.schema
	hooked := [...]bool{Create: s.BeforeSave || s.BeforeCreate, Update: s.BeforeSave || s.BeforeUpdate, Delete: s.BeforeDelete}
	return hooked[kind] && !stmt.SkipHooks
}

// MayChange reports whether hooks or belongs-to saves run before the statement's SQL.
func (m *Model) MayChange(stmt *gorm.Statement, kind Kind) bool {
	return m.HasHooks(stmt, kind) || (kind != Delete && len(m.schema.Relationships.BelongsTo) > 0)
}

// Kind is that of the statement.
func (p *Plan) Kind() Kind { return p.kind }

// Keyed reports whether the conditions give the whole primary key, so that a locking read and the write lock alike.
func (p *Plan) Keyed() bool { return p.keyed }

// NeedsRead reports whether the names depend on what the table holds.
func (p *Plan) NeedsRead() bool { return (p.query != nil || len(p.byKey) > 0) && !p.trusted }

// Distrust has the rows checked even if their keys alone give the names. With wholeRows no index can
// answer for the row, as one would on a server that locks only what it reads.
func (p *Plan) Distrust(wholeRows bool) { p.trusted, p.wholeRows = false, wholeRows }

// Postponed returns a plan with no names, for a statement whose rows cannot be found yet.
func (p *Plan) Postponed() *Plan {
	return &Plan{model: p.model, stmt: p.stmt, kind: p.kind, postponed: true, Incomplete: true}
}

// NamesAreCertain reports whether Presumed gives the names even though the rows are to be read.
func (p *Plan) NamesAreCertain() bool { return p.Presumed != nil && p.model.namesAreTrusted() }

// Guards reports whether each of the rows has an exclusive name, which keeps other writers off it.
func (p *Plan) Guards(rows []Row) bool {
	return !slices.ContainsFunc(rows, func(row Row) bool {
		return !slices.ContainsFunc(p.model.appendLocks(nil, row), func(l lock.Lock) bool { return l.Mode == lock.Exclusive })
	})
}

// MovesRows reports whether the statement assigns a field of a name.
func (p *Plan) MovesRows() bool { return p.after != nil }

// OnOwnTable reports whether the statement goes to the model's table.
func (p *Plan) OnOwnTable() bool { return OnOwnTable(p.stmt) }

// ByCondition reports whether the rows are picked by the statement's WHERE, and not by their keys.
func (p *Plan) ByCondition() bool { return p.query != nil }

// Locks returns the names of the statement, given the stored rows that it touches.
// They are sorted and have no principal.
func (p *Plan) Locks(stored []Row) []lock.Lock {
	m := p.model
	if p.postponed {
		return nil
	}
	locks := make([]lock.Lock, 0, len(m.templates)*(1+len(p.inserted)+len(stored)))
	locks = m.appendLocks(locks, make(Row, len(m.fields))) // the templates with no fields
	for _, row := range slices.Concat(p.inserted, p.reinserted) {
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

// NamesAsTheyAre is Locks without what the statement would make of the rows.
func (p *Plan) NamesAsTheyAre(stored []Row) []lock.Lock { return p.model.Locks(stored) }

// unsupported refuses the statement. how goes on from "a create" or the like.
func (p *Plan) unsupported(how, instead string) error {
	var fields []string
	for _, i := range p.model.named {
		fields = append(fields, p.model.fields[i].Name)
	}
	return fmt.Errorf("%w: model %s is locked by %s, which cannot be known for this %s %s; %s, or lock with WithAppLocks and write under SkipModelLocks",
		lock.ErrUnsupported, p.model.schema.Name, strings.Join(fields, ", "), p.kind, how, instead)
}

// selection says whether Select and Omit let a column through.
type selection struct {
	columns    map[string]bool
	restricted bool
}

func selectionOf(stmt *gorm.Statement, creating, updating bool) selection {
	columns, restricted := stmt.SelectAndOmitColumns(creating, updating)
	return selection{columns, restricted}
}

func (s selection) allows(column string) bool {
	allowed, listed := s.columns[column]
	return allowed || (!listed && !s.restricted)
}
