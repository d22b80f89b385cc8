package analyzer

import (
	"go/ast"
	"go/types"
	"slices"
)

// Under JoinContext or BindContext a context can stand for tx. Those options are set elsewhere, so
// code that passes fn's context on is trusted.

func isContext(t types.Type) bool { return isNamed(t, "context", "Context") }

// mentions reports whether node uses one of the objects.
func (c checker) mentions(node ast.Node, objects map[types.Object]bool) bool {
	for inner := range ast.Preorder(node) {
		if name, ok := inner.(*ast.Ident); ok && objects[c.TypesInfo.Uses[name]] {
			return true
		}
	}
	return false
}

// followContexts notes the contexts that fn makes from a transaction, and says whether it has any.
func (c checker) followContexts(fn *ast.FuncLit) (found bool) {
	for target, value := range assignments(fn) {
		if name, ok := target.(*ast.Ident); ok && isContext(c.TypesInfo.TypeOf(name)) && c.mentions(value, c.transactions) {
			c.transactions[c.TypesInfo.ObjectOf(name)], found = true, true
		}
	}
	return found
}

// passesContext reports whether call is given a context that has a transaction.
func (c checker) passesContext(call *ast.CallExpr) bool {
	return slices.ContainsFunc(call.Args, func(arg ast.Expr) bool {
		t := c.TypesInfo.TypeOf(arg)
		return (isContext(t) || isNamed(t, gormPath, "Session")) && c.mentions(arg, c.transactions)
	})
}

// mayJoinByContext reports whether a handle gets fn's context: in calls, the last of which uses it,
// or in those that follow, as in gorm.G[T](db).Find(ctx).
func (c checker) mayJoinByContext(fn lockedFunc, calls []*ast.CallExpr, stack []ast.Node) bool {
	last := calls[len(calls)-1]
	for i := len(stack) - 1; i > 0; i -= 2 {
		_, selected := stack[i].(*ast.SelectorExpr)
		next, called := stack[i-1].(*ast.CallExpr)
		if !selected || !called || next.Fun != stack[i] {
			break
		}
		calls, last = append(calls, next), next
	}
	return slices.ContainsFunc(calls, c.passesContext) || fn.hasContext && c.onlyPrepares(last)
}

// onlyPrepares reports whether call looks like a constructor, whose result is given a context later.
func (c checker) onlyPrepares(call *ast.CallExpr) bool {
	result := c.TypesInfo.TypeOf(call)
	_, isTuple := result.(*types.Tuple)
	path, name := c.callee(call)
	if path == gormPath && name != "G" && slices.Contains(statements, name) {
		return false
	}
	return !isTuple && !types.Identical(result, types.Universe.Lookup("error").Type())
}
