package analyzer

import (
	"go/ast"
	"go/types"
	"strings"
)

// findMiddleware returns the variables and fields that are set from oncehttp or applockhttp, or from
// another of them.
func (c checker) findMiddleware() map[types.Object]bool {
	found := map[types.Object]bool{}
	for before := -1; before < len(found); {
		before = len(found)
		for _, file := range c.Files {
			for target, value := range assignments(file) {
				if field, ok := target.(*ast.SelectorExpr); ok {
					target = field.Sel
				}
				name, _ := target.(*ast.Ident)
				object := c.TypesInfo.ObjectOf(name)
				if object == nil {
					continue
				}
				if _, isFunc := object.Type().Underlying().(*types.Signature); isFunc && (c.makesMiddleware(value) || c.mentions(value, found)) {
					found[object] = true
				}
			}
		}
	}
	return found
}

func (c checker) makesMiddleware(e ast.Expr) bool {
	for node := range ast.Preorder(e) {
		if call, ok := node.(*ast.CallExpr); ok {
			path, name := c.callee(call)
			if (path == applockPath+"/once/oncehttp" || path == applockPath+"/applockhttp") && strings.HasPrefix(name, "New") {
				return true
			}
		}
	}
	return false
}

// checkWrapMiddleware reports our middleware in echo's own adapter, which keeps a handler's error from it.
func (c checker) checkWrapMiddleware(call *ast.CallExpr) {
	path, name := c.callee(call)
	if strings.HasPrefix(path, "github.com/labstack/echo") && name == "WrapMiddleware" && (c.makesMiddleware(call) || c.mentions(call, c.middleware)) {
		c.report(call, "echo.WrapMiddleware hides the handler's error, so a failed request commits; use applockecho.Wrap", "")
	}
}
