package analyzer

import (
	"go/ast"
	"go/types"
)

// checkUnusedTx reports an fn whose calls cannot reach its transaction.
func (c checker) checkUnusedTx(fn lockedFunc) {
	if c.mentions(fn.Body, map[types.Object]bool{fn.tx: true}) || !c.callsAnything(fn.Body) {
		return
	}
	message := "fn never uses its *gorm.DB, so what it writes is outside the transaction; " +
		"for code that takes only a context use applock.Run, and for work outside the database WithSessionLock"
	if isContext(fn.tx.Type()) {
		message = "fn never uses its own context, so what it writes is outside the transaction"
	}
	c.report(fn.Type, message, "")
}

func (c checker) callsAnything(body ast.Node) bool {
	for node := range ast.Preorder(body) {
		if call, ok := node.(*ast.CallExpr); ok && c.TypesInfo.Types[call.Fun].IsValue() {
			return true
		}
	}
	return false
}
