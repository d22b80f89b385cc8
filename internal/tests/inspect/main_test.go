// Package inspect_test tests Inspect, Terminate and the names of holders.
package inspect_test

import (
	"testing"

	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestMain(m *testing.M) { world.Main(m) }
