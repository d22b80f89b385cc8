package analyzer

import (
	"go/ast"
	"slices"

	"golang.org/x/tools/go/analysis"
)

// checkDroppedLock reports a Lock on the handle given to gorm.G, which starts a new statement.
func (c checker) checkDroppedLock(g *ast.CallExpr) {
	if path, name := c.callee(g); path != gormPath || name != "G" {
		return
	}
	isLock := func(e ast.Expr) bool { return isNamed(c.TypesInfo.TypeOf(e), applockPath, "Scope") }
	_, calls := c.chain(g.Args[0], true)
	for _, call := range calls {
		if _, name := c.callee(call); name != "Scopes" && name != "Clauses" || !slices.ContainsFunc(call.Args, isLock) {
			continue
		}
		var edits []analysis.TextEdit
		onlyLocks := !slices.ContainsFunc(call.Args, func(e ast.Expr) bool { return !isLock(e) })
		if call == g.Args[0] && onlyLocks && !g.Ellipsis.IsValid() { // G(db.Scopes(lock)) becomes G(db, lock)
			edits = []analysis.TextEdit{
				{Pos: c.handleOf(call).End(), End: call.Args[0].Pos(), NewText: []byte(", ")},
				{Pos: call.Args[len(call.Args)-1].End(), End: call.End()},
			}
		}
		c.report(g, "gorm.G drops the Lock of its handle; write gorm.G[T](db, applock.Lock(name))",
			"Pass the Lock to gorm.G", edits...)
	}
}
