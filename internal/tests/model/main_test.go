// Package model_test tests model locks.
package model_test

import (
	"testing"

	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestMain(m *testing.M) { world.Main(m) }
