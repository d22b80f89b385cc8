// Applockvet reports mistakes in the use of github.com/gorm-applock/applock that the compiler
// accepts. Run it by itself or through go vet:
//
//	applockvet ./...
//	go vet -vettool="$(command -v applockvet)" ./...
package main

import (
	"golang.org/x/tools/go/analysis/singlechecker"

	"github.com/gorm-applock/applock/cmd/applockvet/analyzer"
)

func main() { singlechecker.Main(analyzer.Analyzer) }
