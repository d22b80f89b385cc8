// Package manual_test tests the manual: its code, links and SQL.
package manual_test

import (
	"os"
	"testing"

	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestMain(m *testing.M) {
	if err := os.Chdir("../../.."); err != nil { // the manual's paths start at the root
		panic(err)
	}
	world.Main(m)
}
