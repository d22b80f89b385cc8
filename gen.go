package applock

import "gorm.io/gorm/clause"

// Name implements clause.Interface, the only kind of foreign clause that gorm.io/gen's Clauses accepts:
//
//	q.Invoice.Clauses(applock.Lock("invoice:481")).Where(q.Invoice.ID.Eq(481)).Update(q.Invoice.Status, "final")
func (Scope) Name() string { return "APPLOCK" }

// MergeClause implements clause.Interface. GORM calls [Scope.ModifyStatement] in its place.
func (Scope) MergeClause(*clause.Clause) {}
