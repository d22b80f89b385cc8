// Package transaction_test tests how a transaction begins and ends: isolation, savepoints, AfterCommit and Connector.
package transaction_test

import (
	"testing"

	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestMain(m *testing.M) { world.Main(m) }
