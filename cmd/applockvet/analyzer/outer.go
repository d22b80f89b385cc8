package analyzer

import (
	"fmt"
	"go/ast"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
)

// checkOuterDB looks into the fn of a locking call for work outside its transaction.
func (c checker) checkOuterDB(call *ast.CallExpr) {
	path, name := c.callee(call)
	locks := inApplock(path) && slices.Contains(transactional, name)
	if !locks && (path != gormPath || name != "Transaction") || c.handleOf(call) == nil {
		return
	}
	outer, calls := c.chain(c.handleOf(call), true)
	// Then fn joins the outer transaction, and both are one connection.
	joins := c.isTransaction(outer) || slices.ContainsFunc(append(calls, call), c.passesContext)
	for _, arg := range call.Args {
		if name, ok := arg.(*ast.Ident); ok && c.values[c.TypesInfo.Uses[name]] != nil {
			arg = c.values[c.TypesInfo.Uses[name]]
		}
		literal, ok := arg.(*ast.FuncLit)
		if !ok {
			continue
		}
		fn := lockedFunc{FuncLit: literal, tx: c.txOf(literal, name == "Run"), outer: outer, joins: joins}
		if fn.tx == nil {
			continue
		}
		c.transactions[fn.tx] = true
		fn.hasContext = c.followContexts(literal) || isContext(fn.tx.Type())
		if locks && !c.checkHandles(fn) && !joins {
			c.checkUnusedTx(fn)
		}
	}
}

// lockedFunc is the fn of a locking call.
type lockedFunc struct {
	*ast.FuncLit
	// tx is the parameter that has the transaction: a *gorm.DB or, for Run, a context.
	tx *types.Var
	// outer is the handle that the call was made on.
	outer             ast.Expr
	joins, hasContext bool
}

// txOf returns fn's *gorm.DB parameter, or its context.
func (c checker) txOf(fn *ast.FuncLit, inContext bool) *types.Var {
	for parameter := range c.TypesInfo.TypeOf(fn).(*types.Signature).Params().Variables() {
		if isNamed(parameter.Type(), gormPath, "DB") || inContext && isContext(parameter.Type()) {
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

// checkHandles reports the uses of the outer handle and of global ones, and says whether there are any.
func (c checker) checkHandles(fn lockedFunc) (found bool) {
	ast.PreorderStack(fn.Body, nil, func(node ast.Node, stack []ast.Node) bool {
		if c.runsOutsideTransaction(node, stack) {
			return false
		}
		call, ok := node.(*ast.CallExpr)
		if !ok {
			return true
		}
		for _, handle := range c.usedHandles(call, map[*types.Var]bool{}) {
			origin, calls := c.chain(handle, true)
			isOuter := c.same(origin, fn.outer)
			outside := isOuter && !fn.joins || c.isGlobal(origin) && !c.isTransaction(origin)
			if outside && !c.assigns(fn.FuncLit, origin) && !c.mayJoinByContext(fn, append(calls, call), stack) {
				found = true
				c.reportHandle(fn, call, handle, stack, isOuter)
			}
		}
		return true
	})
	return found
}

// isGlobal reports whether e is a package's variable, a field of one, or a function's that has no input.
func (c checker) isGlobal(e ast.Expr) bool {
	switch e := e.(type) {
	case *ast.Ident:
		object := c.TypesInfo.Uses[e]
		return object != nil && object.Pkg() != nil && object.Parent() == object.Pkg().Scope()
	case *ast.SelectorExpr:
		return c.isGlobal(e.Sel) || c.isGlobal(e.X)
	case *ast.CallExpr:
		_, name := c.callee(e)
		return name != "" && len(e.Args) == 0 && c.isGlobal(e.Fun)
	}
	return false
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

func (c checker) reportHandle(fn lockedFunc, call *ast.CallExpr, handle ast.Expr, stack []ast.Node, isOuter bool) {
	used, calls := c.chain(handle, false)
	remedy := "use fn's own *gorm.DB"
	var edits []analysis.TextEdit
	if isContext(fn.tx.Type()) {
		remedy = "give it fn's own context"
	} else if isOuter && c.canReplace(used, append(calls, call), fn.tx, stack) { // a global may be another database
		edits = append(edits, replace(used, fn.tx.Name()))
	}
	c.report(used, fmt.Sprintf("%s is outside the transaction that holds the lock, and may wait for it; %s", types.ExprString(used), remedy),
		"Use "+fn.tx.Name(), edits...)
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
