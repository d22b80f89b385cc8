// Package session_test tests session locks, leaders and Fence.
package session_test

import (
	"testing"

	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestMain(m *testing.M) { world.Main(m) }

// conformance is the contract of session locks. Each method runs on every engine that has them.
type conformance struct{}

func TestConformance(t *testing.T) { world.Conformance(t, conformance{}) }
