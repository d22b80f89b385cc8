// Package analyzer has the checks of applockvet, for golangci-lint or a multichecker.
package analyzer

import (
	"go/ast"
	"go/types"
	"regexp"
	"slices"

	"golang.org/x/tools/go/analysis"
)

// Analyzer reports mistakes in the use of applock that the compiler accepts.
var Analyzer = &analysis.Analyzer{
	Name: "applockvet",
	Doc: `report mistakes in the use of applock

It reports:
  - the outer db or a global *gorm.DB used inside a locked fn, without fn's context;
  - a locked fn that never uses its tx, or the context that Run gives it;
  - oncehttp or applockhttp given to echo.WrapMiddleware;
  - a Lock that gorm.G drops, as in gorm.G[T](db.Scopes(applock.Lock(name)));
  - a constant template that names no field of its model.

To mark a deliberate use, put this comment on or above the statement or function:

	//applock:ignore the reason`,
	Run: run,
}

// checker checks one file.
type checker struct {
	*analysis.Pass
	values   values
	ignored  []ast.Node
	reported map[ast.Node]bool
	// transactions are the parameters seen so far that have a transaction, and the contexts made from them.
	transactions map[types.Object]bool
	// middleware are the package's variables and fields that hold one of ours.
	middleware map[types.Object]bool
}

func run(pass *analysis.Pass) (any, error) {
	values, middleware := valuesOf(pass.TypesInfo, pass.Files), checker{Pass: pass}.findMiddleware()
	for _, file := range pass.Files {
		c := checker{Pass: pass, values: values, middleware: middleware, ignored: ignoredNodes(pass, file),
			reported: map[ast.Node]bool{}, transactions: map[types.Object]bool{}}
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.CallExpr:
				c.checkOuterDB(node)
				c.checkDroppedLock(node)
				c.checkWrapMiddleware(node)
			case *ast.FuncDecl:
				c.checkTemplates(node)
			}
		}
	}
	return nil, nil
}

var ignoreComment = regexp.MustCompile(`^//\s*applock:ignore\b`)

// ignoredNodes returns what starts on the line of an ignore comment or, if nothing does, what follows it.
func ignoredNodes(pass *analysis.Pass, file *ast.File) (nodes []ast.Node) {
	for _, group := range file.Comments {
		for _, comment := range group.List {
			if !ignoreComment.MatchString(comment.Text) {
				continue
			}
			marked := nodesOnLine(pass, file, pass.Fset.Position(comment.Pos()).Line)
			if len(marked) == 0 {
				marked = nodesOnLine(pass, file, pass.Fset.Position(group.End()).Line+1)
			}
			nodes = append(nodes, marked...)
		}
	}
	return nodes
}

func nodesOnLine(pass *analysis.Pass, file *ast.File, line int) (nodes []ast.Node) {
	for node := range ast.Preorder(file) {
		switch node.(type) {
		case *ast.Comment, *ast.CommentGroup:
		default:
			if pass.Fset.Position(node.Pos()).Line == line {
				nodes = append(nodes, node)
			}
		}
	}
	return nodes
}

// report tells of a mistake at node, once. The edits, if any, mend it.
func (c checker) report(node ast.Node, message, fix string, edits ...analysis.TextEdit) {
	again := c.reported[node]
	c.reported[node] = true
	if again || slices.ContainsFunc(c.ignored, func(outer ast.Node) bool { return contains(outer, node) }) {
		return
	}
	d := analysis.Diagnostic{Pos: node.Pos(), End: node.End(), Message: message}
	if len(edits) > 0 {
		d.SuggestedFixes = []analysis.SuggestedFix{{Message: fix, TextEdits: edits}}
	}
	c.Report(d)
}

func contains(outer, inner ast.Node) bool {
	return outer.Pos() <= inner.Pos() && inner.End() <= outer.End()
}

func replace(node ast.Node, text string) analysis.TextEdit {
	return analysis.TextEdit{Pos: node.Pos(), End: node.End(), NewText: []byte(text)}
}
