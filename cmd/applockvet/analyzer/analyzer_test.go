package analyzer_test

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/tools/go/analysis/analysistest"

	"github.com/gorm-applock/applock/cmd/applockvet/analyzer"
)

// goInTestdata runs a go command in testdata, whose workspace has the real library, GORM and echo.
func goInTestdata(args ...string) (string, error) {
	command := exec.Command("go", args...)
	command.Dir = analysistest.TestData()
	command.Env = append(command.Environ(), "GOWORK="+filepath.Join(command.Dir, "go.work"))
	output, err := command.CombinedOutput()
	return string(output), err
}

func TestReportsAndFixes(t *testing.T) {
	if output, err := goInTestdata("list", "-deps", "./..."); err != nil { // analysistest downloads nothing
		t.Fatal(output)
	}
	analysistest.RunWithSuggestedFixes(t, analysistest.TestData(), analyzer.Analyzer, "./...")
}

func TestRunsUnderGoVet(t *testing.T) {
	tool := filepath.Join(t.TempDir(), "applockvet.exe")
	if output, err := exec.Command("go", "build", "-o", tool, "..").CombinedOutput(); err != nil {
		t.Fatalf("%s", output)
	}
	output, err := goInTestdata("vet", "-vettool="+tool, "./dropped")
	if err == nil || !strings.Contains(output, "gorm.G drops the Lock") {
		t.Errorf("go vet gave %v:\n%s", err, output)
	}
}
