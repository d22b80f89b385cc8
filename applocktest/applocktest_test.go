package applocktest_test

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applocktest"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

func nothing(*gorm.DB) error { return nil }

// spy is a test whose failures can be examined.
type spy struct {
	testing.TB
	failures []string
	cleanup  func()
}

func (s *spy) Errorf(format string, args ...any) {
	s.failures = append(s.failures, fmt.Sprintf(format, args...))
}

func (s *spy) Cleanup(fn func()) { s.cleanup = fn }

func (s *spy) take() string {
	defer func() { s.failures = nil }()
	return strings.Join(s.failures, "\n")
}

func TestAssertions(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, s := d.Open(t), &spy{TB: t}
		require.NoError(t, db.Use(applock.New()))
		fails := func(ok bool, reason string) {
			t.Helper()
			assert.False(t, ok)
			assert.Contains(t, s.take(), reason)
		}
		require.NoError(t, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
			assert.True(t, applocktest.AssertHeld(t, tx, "a"))
			assert.True(t, applocktest.AssertNotHeld(t, tx, "b"))
			assert.True(t, applocktest.AssertNotHeld(t, tx, "a", applock.Principal("other")))
			fails(applocktest.AssertHeld(s, tx, "b"), `does not hold "b"`)
			fails(applocktest.AssertNotHeld(s, tx, "a"), `holds "a" (Exclusive)`)
			fails(applocktest.AssertHeld(s, tx, "a", applock.Shared), "cannot assert the mode Shared")
			return nil
		}))
		fails(applocktest.AssertHeld(s, db, "a"), "no open transaction")
		fails(applocktest.AssertNotHeld(s, db, "a"), "no open transaction")
	}, testdb.SQLite, testdb.Postgres)
}

func TestFailNext(t *testing.T) {
	db, recorder := openDB(t)
	recorder.FailNext("b", applock.ErrDeadlock)
	recorder.FailNext("b", assert.AnError)
	runs := 0
	run := func(*gorm.DB) error { runs++; return nil }

	require.NoError(t, applock.WithAppLock(db, "a", nothing))
	var refusal *applock.Error
	require.ErrorAs(t, applock.WithAppLocks(db, []string{"b", "a"}, run), &refusal)
	assert.Equal(t, &applock.Error{Resource: "b", Code: -3, Stage: applock.StageServer, Err: applock.ErrDeadlock}, refusal)
	require.ErrorIs(t, applock.WithAppLock(db, "b", run), assert.AnError)
	assert.Zero(t, runs)

	recorder.FailNext("b", applock.ErrTimeout)
	require.NoError(t, applock.WithAppLock(db, "b", run, applock.Retry(1)))
	assert.Equal(t, 1, runs)
	assert.Len(t, recorder.Requests(), 5)
}

func TestFailNextFailsOneOfMany(t *testing.T) {
	db, recorder := openDB(t)
	recorder.FailNext("a", assert.AnError)
	var wg sync.WaitGroup
	var failed atomic.Int32
	for range 20 {
		wg.Go(func() {
			if applock.WithAppLock(db, "a", nothing) != nil {
				failed.Add(1)
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, 1, failed.Load())
	assert.Len(t, recorder.Requests(), 20)
}

func TestFailNextMisused(t *testing.T) {
	s := &spy{TB: t}
	recorder := applocktest.NewRecorder(s)
	recorder.FailNext("a", nil)
	assert.Contains(t, s.take(), "needs an error")
	recorder.FailNext("invoce:1", applock.ErrTimeout)
	s.cleanup()
	assert.Equal(t, `applocktest: no request for "invoce:1" came after FailNext`, s.take())
}

func TestRequestsOfOneCall(t *testing.T) {
	db, _ := openDB(t)
	recorder := applocktest.NewRecorder(t)
	require.NoError(t, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
		return tx.Scopes(applock.Lock("b")).Exec("SELECT 1").Error
	}, applock.Shared, recorder))
	require.NoError(t, applock.WithAppLock(db, "unseen", nothing))

	recorder.Requests()[0][0].Resource = "changed in a copy"
	assert.Equal(t, [][]applock.Claim{{{Resource: "a", Mode: applock.Shared}}, {{Resource: "b"}}}, recorder.Requests())
}

func TestFailNextMakesATryFindItsNameBusy(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, locks := d.Open(t), applocktest.NewRecorder(t)
		require.NoError(t, db.Use(applock.New(locks)))
		export := func(tx *gorm.DB) error {
			applocktest.AssertHeld(t, tx, "export", applock.Slots(3))
			return nil
		}
		locks.FailNext("export", applock.ErrTimeout)
		for _, want := range []bool{false, true} {
			ran, err := applock.TryWithAppLock(db, "export", export, applock.Slots(3))
			require.NoError(t, err)
			assert.Equal(t, want, ran)
		}
		assert.Equal(t, [][]applock.Claim{{{Resource: "export"}}, {{Resource: "export"}}}, locks.Requests())
	})
}
