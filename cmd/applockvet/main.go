// Applockvet reports mistakes in the use of github.com/gorm-applock/applock that the compiler
// accepts. Run it by itself or through go vet:
//
//	applockvet ./...
//	go vet -vettool="$(command -v applockvet)" ./...
//
// With -fix it applies the fixes that are safe. Package analyzer lists the checks.
//
// It does not report the outer db in a goroutine or an AfterCommit function, where tx would be
// wrong, nor a handle named tx... or ...Tx, which it takes for a transaction. It trusts code that
// passes the function's context on, as it cannot tell whether the plugin has JoinContext. It cannot
// see:
//
//   - into a locked function that is a named function or a method;
//   - a handle with Scopes that reaches gorm.G through a parameter or a field;
//   - middleware that reaches echo from another package or through a parameter;
//   - a template that is built at run time, or whose model is in another package;
//   - what another package's function does with the outer db, so it reports that call.
package main

import (
	"golang.org/x/tools/go/analysis/singlechecker"

	"github.com/gorm-applock/applock/cmd/applockvet/analyzer"
)

func main() { singlechecker.Main(analyzer.Analyzer) }
