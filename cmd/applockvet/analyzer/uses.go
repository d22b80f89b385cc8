package analyzer

import (
	"go/ast"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/types/typeutil"
)

var (
	// statements are the methods of gorm.DB that send SQL, and the function that starts a generic chain.
	statements = strings.Fields(`Association Begin Connection Count Create CreateInBatches Delete Exec Find FindInBatches First
		FirstOrCreate FirstOrInit G Last Pluck Row Rows Save Scan Take Transaction Update UpdateColumn UpdateColumns Updates`)
	// transactional are the functions of applock's packages that begin or join a transaction on their handle.
	transactional = strings.Fields(`Acquire Add AddAfter AfterCommit Do DoIn Fence Held LockInBatches Release Run TryWithAppLock
		WithAppLock WithAppLocks WithFreeLocks WithRecordLock`)
)

// usedHandles returns the handles on which call runs statements, or that it passes on for that.
func (c checker) usedHandles(call *ast.CallExpr, seen map[*types.Var]bool) (handles []ast.Expr) {
	path, name := c.callee(call)
	if path == gormPath || inApplock(path) {
		if handle := c.handleOf(call); handle != nil && (slices.Contains(statements, name) || slices.Contains(transactional, name)) {
			return []ast.Expr{handle}
		}
		return nil
	}
	if signature, ok := c.TypesInfo.TypeOf(call.Fun).(*types.Signature); ok {
		for i, arg := range call.Args {
			if i < signature.Params().Len() && isHandle(signature.Params().At(i).Type()) && c.mayUse(call, signature.Params().At(i), seen) {
				handles = append(handles, arg)
			}
		}
	}
	return handles
}

// mayUse reports whether the function that call names runs statements on a parameter. Unless its
// code is in this package, that is assumed.
func (c checker) mayUse(call *ast.CallExpr, parameter *types.Var, seen map[*types.Var]bool) bool {
	f := typeutil.StaticCallee(c.TypesInfo, call)
	if f == nil || f.Pkg() != c.Pkg {
		return true
	}
	parameter = parameter.Origin()
	if seen[parameter] {
		return false
	}
	seen[parameter] = true
	for _, file := range c.Files {
		for _, declaration := range file.Decls {
			if function, ok := declaration.(*ast.FuncDecl); ok && function.Name.Pos() == f.Pos() {
				return c.uses(function, parameter, seen)
			}
		}
	}
	return true
}

func (c checker) uses(function *ast.FuncDecl, parameter *types.Var, seen map[*types.Var]bool) bool {
	isParameter := func(handle ast.Expr) bool {
		origin, _ := c.chain(handle, true)
		name, ok := origin.(*ast.Ident)
		return ok && c.TypesInfo.Uses[name] == parameter
	}
	for node := range ast.Preorder(function) {
		if call, ok := node.(*ast.CallExpr); ok && slices.ContainsFunc(c.usedHandles(call, seen), isParameter) {
			return true
		}
	}
	return false
}
