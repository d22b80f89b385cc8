package main

import (
	"fmt"
	"go/ast"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
)

// checkOuterDB looks into the fn of a locking call for uses of the handle that the call was made on.
func (c checker) checkOuterDB(call *ast.CallExpr) {
	path, name := c.callee(call)
	locks := inApplock(path) && slices.Contains(transactional, name)
	if !locks && (path != gormPath || name != "Transaction") || c.handleOf(call) == nil {
		return
	}
	outer, _ := c.chain(c.handleOf(call), true)
	for _, arg := range call.Args {
		if name, ok := arg.(*ast.Ident); ok && c.values[c.TypesInfo.Uses[name]] != nil {
			arg = c.values[c.TypesInfo.Uses[name]]
		}
		fn, ok := arg.(*ast.FuncLit)
		if !ok || c.txOf(fn) == nil {
			continue
		}
		c.transactions[c.txOf(fn)] = true
		// If the outer handle is a transaction, fn joins it, and both are one connection.
		if locks && !c.isTransaction(outer) && !c.assigns(fn, outer) {
			c.checkLockedFunc(fn, outer)
		}
	}
}

// txOf returns fn's *gorm.DB parameter.
func (c checker) txOf(fn *ast.FuncLit) *types.Var {
	for parameter := range c.TypesInfo.TypeOf(fn).(*types.Signature).Params().Variables() {
		if isNamed(parameter.Type(), gormPath, "DB") {
			return parameter
		}
	}
	return nil
}

// isTransaction knows the result of Begin, the parameter of a transaction's function, and GORM's
// custom of calling any other transaction tx.
func (c checker) isTransaction(handle ast.Expr) bool {
	switch handle := handle.(type) {
	case *ast.CallExpr:
		_, name := c.callee(handle)
		return name == "Begin"
	case *ast.Ident:
		if c.transactions[c.TypesInfo.Uses[handle]] {
			return true
		}
	}
	name := types.ExprString(handle)
	name = name[strings.LastIndex(name, ".")+1:]
	return strings.HasPrefix(name, "tx") || strings.HasSuffix(name, "Tx")
}

func (c checker) assigns(fn *ast.FuncLit, handle ast.Expr) bool {
	for node := range ast.Preorder(fn) {
		if assignment, ok := node.(*ast.AssignStmt); ok && slices.ContainsFunc(assignment.Lhs, func(e ast.Expr) bool { return c.same(e, handle) }) {
			return true
		}
	}
	return false
}

func (c checker) checkLockedFunc(fn *ast.FuncLit, outer ast.Expr) {
	ast.PreorderStack(fn.Body, nil, func(node ast.Node, stack []ast.Node) bool {
		if c.runsOutsideTransaction(node, stack) {
			return false
		}
		call, ok := node.(*ast.CallExpr)
		if !ok {
			return true
		}
		for _, handle := range c.usedHandles(call, map[*types.Var]bool{}) {
			if origin, _ := c.chain(handle, true); c.same(origin, outer) {
				c.reportOuterDB(fn, call, handle, stack)
			}
		}
		return true
	})
}

// runsOutsideTransaction reports whether node is code that must not use tx, or sends nothing.
func (c checker) runsOutsideTransaction(node ast.Node, stack []ast.Node) bool {
	switch node.(type) {
	case *ast.GoStmt:
		return true
	case *ast.FuncLit:
		if call, ok := stack[len(stack)-1].(*ast.CallExpr); ok {
			_, name := c.callee(call)
			return name == "AfterCommit" || name == "Go" || name == "ToSQL"
		}
	}
	return false
}

func (c checker) reportOuterDB(fn *ast.FuncLit, call *ast.CallExpr, handle ast.Expr, stack []ast.Node) {
	used, calls := c.chain(handle, false)
	tx := c.txOf(fn)
	var edits []analysis.TextEdit
	if c.canReplace(used, append(calls, call), tx, stack) {
		edits = append(edits, replace(used, tx.Name()))
	}
	c.report(used, fmt.Sprintf("%s is outside the transaction that holds the lock, and may wait for it; use fn's own *gorm.DB", types.ExprString(used)),
		"Use "+tx.Name(), edits...)
}

// canReplace reports whether tx can stand for used with no other change of meaning.
func (c checker) canReplace(used ast.Expr, calls []*ast.CallExpr, tx *types.Var, stack []ast.Node) bool {
	_, visible := c.Pkg.Scope().Innermost(used.Pos()).LookupParent(tx.Name(), used.Pos())
	inOtherFunc := slices.ContainsFunc(stack, func(node ast.Node) bool { _, ok := node.(*ast.FuncLit); return ok })
	_, earlier := c.chain(used, true)
	if visible != tx || inOtherFunc || slices.ContainsFunc(earlier, c.addsToStatement) || c.isOnlyUsedIn(tx.Parent(), used) {
		return false
	}
	if isNamed(c.TypesInfo.TypeOf(used), applockPath, "DB") { // tx lacks its methods
		return !slices.ContainsFunc(calls, func(call *ast.CallExpr) bool { path, _ := c.callee(call); return path != gormPath })
	}
	_, last := c.callee(calls[len(calls)-1])
	return last != "Begin" && last != "Connection"
}

// isOnlyUsedIn reports whether e is a variable that Go would call unused once scope no longer uses it.
func (c checker) isOnlyUsedIn(scope *types.Scope, e ast.Expr) bool {
	name, ok := e.(*ast.Ident)
	if !ok || c.values[c.TypesInfo.Uses[name]] == nil {
		return false
	}
	variable := c.TypesInfo.Uses[name]
	for use, object := range c.TypesInfo.Uses {
		if object == variable && !scope.Contains(use.Pos()) {
			return false
		}
	}
	return true
}

func (c checker) addsToStatement(call *ast.CallExpr) bool {
	_, name := c.callee(call)
	return name != "WithContext" && name != "Wrap"
}
