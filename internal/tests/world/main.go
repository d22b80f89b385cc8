package world

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"testing"

	"go.uber.org/goleak"

	"github.com/gorm-applock/applock/internal/testdb"
)

// Main is a suite's TestMain. It also fails if the tests leave a goroutine behind.
func Main(m *testing.M) {
	// The tests mostly wait for a server, so one for each core is too few. -parallel still overrides this.
	_ = flag.Set("test.parallel", strconv.Itoa(max(runtime.GOMAXPROCS(0), 4)))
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

// NeedsFull skips a part of a slow matrix, unless Full.
func NeedsFull(t *testing.T) {
	t.Helper()
	if !Full() {
		t.Skip("slow; set APPLOCK_TEST_FULL=1")
	}
}

// Size is how much a test does: quick by default, and full if Full.
func Size(quick, full int) int {
	if Full() {
		return full
	}
	return quick
}
