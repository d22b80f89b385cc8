package analyzer

import (
	"go/ast"
	"go/token"
	"go/types"
	"iter"

	"golang.org/x/tools/go/ast/inspector"
	"golang.org/x/tools/go/types/typeutil"
)

const (
	applockPath = "github.com/gorm-applock/applock"
	gormPath    = "gorm.io/gorm"
)

// isNamed reports whether t is the named type, or a pointer to it.
func isNamed(t types.Type, path, name string) bool {
	if pointer, ok := types.Unalias(t).(*types.Pointer); ok {
		t = pointer.Elem()
	}
	named, ok := types.Unalias(t).(*types.Named)
	return ok && named.Obj().Name() == name && pathOf(named.Obj()) == path
}

func isHandle(t types.Type) bool { return isNamed(t, gormPath, "DB") || isNamed(t, applockPath, "DB") }

func pathOf(object types.Object) string {
	if object.Pkg() == nil {
		return ""
	}
	return object.Pkg().Path()
}

func inApplock(path string) bool {
	return path == applockPath || path == applockPath+"/once" || path == applockPath+"/outbox"
}

// callee returns the package and name of the function or method that call names, if it names one.
func (c checker) callee(call *ast.CallExpr) (path, name string) {
	if f, ok := typeutil.Callee(c.TypesInfo, call).(*types.Func); ok {
		return pathOf(f), f.Name()
	}
	return "", ""
}

// handleOf returns the database handle that call has as its receiver or, failing that, as an argument.
func (c checker) handleOf(call *ast.CallExpr) ast.Expr {
	if selector, ok := ast.Unparen(call.Fun).(*ast.SelectorExpr); ok && isHandle(c.TypesInfo.TypeOf(selector.X)) {
		return selector.X
	}
	for _, arg := range call.Args {
		if isHandle(c.TypesInfo.TypeOf(arg)) {
			return arg
		}
	}
	return nil
}

// chain takes db.WithContext(ctx).Where(x) apart into db and its calls, last first. With
// throughVariables it goes on into the value of db, if that is a handle made in the same way.
func (c checker) chain(e ast.Expr, throughVariables bool) (root ast.Expr, calls []*ast.CallExpr) {
	for {
		root = ast.Unparen(e)
		switch root := root.(type) {
		case *ast.CallExpr:
			if path, name := c.callee(root); (path == gormPath || path == applockPath) && name != "Begin" && c.handleOf(root) != nil {
				e, calls = c.handleOf(root), append(calls, root)
				continue
			}
		case *ast.Ident:
			if value := c.values[c.TypesInfo.Uses[root]]; value != nil && throughVariables {
				e = value
				continue
			}
		}
		return root, calls
	}
}

// same reports whether a and b are one variable, one path of fields, or one call whose result a variable keeps.
func (c checker) same(a, b ast.Expr) bool {
	switch a := a.(type) {
	case *ast.Ident:
		b, ok := b.(*ast.Ident)
		return ok && c.TypesInfo.ObjectOf(a) == c.TypesInfo.ObjectOf(b)
	case *ast.SelectorExpr:
		b, ok := b.(*ast.SelectorExpr)
		return ok && c.same(a.Sel, b.Sel) && c.same(a.X, b.X)
	default:
		return a == b
	}
}

// values has the value of each variable that is set only where it is declared.
type values map[types.Object]ast.Expr

func valuesOf(info *types.Info, files []*ast.File) values {
	found, changed := values{}, []ast.Expr{}
	for node := range inspector.New(files).PreorderSeq() {
		switch node := node.(type) {
		case *ast.AssignStmt:
			for i, target := range node.Lhs {
				if name, ok := target.(*ast.Ident); ok && info.Defs[name] != nil && len(node.Lhs) == len(node.Rhs) {
					found[info.Defs[name]] = node.Rhs[i]
				} else {
					changed = append(changed, target)
				}
			}
		case *ast.ValueSpec:
			for i, name := range node.Names {
				// Another package may set a package's variable.
				if object := info.Defs[name]; len(node.Values) == len(node.Names) && object.Parent() != object.Pkg().Scope() {
					found[object] = node.Values[i]
				}
			}
		case *ast.UnaryExpr:
			if node.Op == token.AND {
				changed = append(changed, node.X)
			}
		}
	}
	for _, target := range changed {
		if name, ok := target.(*ast.Ident); ok {
			delete(found, info.Uses[name])
		}
	}
	return found
}

// assignments yields each variable or field that is set in root, with the expression that sets it.
func assignments(root ast.Node) iter.Seq2[ast.Expr, ast.Expr] {
	return func(yield func(target, value ast.Expr) bool) {
		for node := range ast.Preorder(root) {
			var targets, values []ast.Expr
			switch node := node.(type) {
			case *ast.AssignStmt:
				targets, values = node.Lhs, node.Rhs
			case *ast.KeyValueExpr:
				targets, values = []ast.Expr{node.Key}, []ast.Expr{node.Value}
			case *ast.ValueSpec:
				for _, name := range node.Names {
					targets = append(targets, name)
				}
				values = node.Values
			}
			for i, target := range targets {
				if len(values) > 0 && !yield(target, values[min(i, len(values)-1)]) {
					return
				}
			}
		}
	}
}
