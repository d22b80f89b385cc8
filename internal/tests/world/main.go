package world

import (
	"fmt"
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/gorm-applock/applock/internal/testdb"
)

// Main is a suite's TestMain. It also fails if the tests leave a goroutine behind.
func Main(m *testing.M) {
	code := testdb.Main(m)
	// GORM's statement cache never stops its goroutine, and the fuzzer keeps one for signals.
	err := goleak.Find(goleak.IgnoreAnyFunction("gorm.io/gorm/internal/lru.NewLRU[...].func1"), goleak.IgnoreAnyFunction("os/signal.NotifyContext.func1"))
	if code == 0 && err != nil {
		fmt.Println(err)
		code = 1
	}
	os.Exit(code)
}

// Full reports whether the slow matrices run too, as they do in CI.
func Full() bool { return os.Getenv("APPLOCK_TEST_FULL") == "1" }
