// Package core_test tests transaction locks: the contract, scopes, the queue, slots and faults.
package core_test

import (
	"os"
	"testing"

	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestMain(m *testing.M) {
	if dsn := os.Getenv(workerDSNVariable); dsn != "" {
		os.Exit(incrementInProcess(dsn))
	}
	world.Main(m)
}
