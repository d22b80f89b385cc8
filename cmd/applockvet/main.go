// Applockvet reports mistakes in the use of github.com/gorm-applock/applock that the compiler
// accepts. Run it by itself or through go vet:
//
//	applockvet ./...
//	go vet -vettool="$(command -v applockvet)" ./...
package main

import (
	"go/ast"
	"go/types"
	"regexp"
	"slices"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/analysis/singlechecker"
)

var analyzer = &analysis.Analyzer{
	Name: "applockvet",
	Doc: `report mistakes in the use of applock

It reports:
  - the outer db used inside a locked fn, which has its own tx;
  - a Lock that gorm.G drops, as in gorm.G[T](db.Scopes(applock.Lock(name)));
  - a constant template that names no field of its model.

To mark a deliberate use, put this comment on or above the statement or function:

	//applock:ignore the reason`,
	Run: run,
}

func main() { singlechecker.Main(analyzer) }

// checker checks one file.
type checker struct {
	*analysis.Pass
	values   values
	ignored  []ast.Node
	reported map[ast.Node]bool
	// transactions are the tx parameters seen so far.
	transactions map[types.Object]bool
}

func run(pass *analysis.Pass) (any, error) {
	values := valuesOf(pass.TypesInfo, pass.Files)
	for _, file := range pass.Files {
		c := checker{Pass: pass, values: values, ignored: ignoredNodes(pass, file),
			reported: map[ast.Node]bool{}, transactions: map[types.Object]bool{}}
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.CallExpr:
				c.checkOuterDB(node)
				c.checkDroppedLock(node)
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
	if c.reported[node] || slices.ContainsFunc(c.ignored, func(outer ast.Node) bool { return contains(outer, node) }) {
		return
	}
	c.reported[node] = true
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
