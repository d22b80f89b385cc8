package txn_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// savepointLog keeps the statements about savepoints, in a short form.
type savepointLog struct {
	logger.Interface
	mu   sync.Mutex
	sent []string
}

var shorten = strings.NewReplacer("ROLLBACK TO SAVEPOINT applock_", "undo ", "RELEASE SAVEPOINT applock_", "release ", "SAVEPOINT applock_", "set ")

func (l *savepointLog) Trace(_ context.Context, _ time.Time, line func() (string, int64), _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if sql, _ := line(); strings.Contains(sql, "SAVEPOINT") {
		l.sent = append(l.sent, shorten.Replace(sql))
	}
}

func (l *savepointLog) take() (sent []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	sent, l.sent = l.sent, nil
	return sent
}

// openCall starts a nested call on a goroutine of its own. It stays open until end gives it a result.
func openCall(t *testing.T, tx *gorm.DB) (end func(result error)) {
	t.Helper()
	inside, results, done := make(chan struct{}), make(chan error, 1), make(chan error, 1)
	go func() {
		done <- applock.WithAppLock(tx, "a", func(*gorm.DB) error {
			close(inside)
			return <-results
		})
	}()
	select {
	case <-inside:
	case err := <-done:
		t.Fatalf("the call did not start: %v", err)
	}
	return func(result error) {
		results <- result
		assert.Equal(t, result, <-done)
	}
}

func inLoggedTransaction(t *testing.T, test func(tx *gorm.DB, log *savepointLog)) {
	t.Helper()
	log := &savepointLog{Interface: logger.Discard}
	db := openSQLite(t).Session(&gorm.Session{Logger: log})
	require.NoError(t, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
		test(tx, log)
		return nil
	}))
}

func openSQLite(t *testing.T, opts ...applock.Option) *gorm.DB {
	t.Helper()
	db := testdb.New(t, testdb.SQLite).Open(t)
	require.NoError(t, db.Use(applock.New(opts...)))
	return db
}

func TestSavepointIsReleasedOnlyAfterAllLaterOnes(t *testing.T) {
	inLoggedTransaction(t, func(tx *gorm.DB, log *savepointLog) {
		first, second, third := openCall(t, tx), openCall(t, tx), openCall(t, tx)
		assert.Equal(t, []string{"set 1", "set 2", "set 3"}, log.take())
		second(nil)
		assert.Empty(t, log.take(), "that would release the third too")
		third(nil)
		assert.Equal(t, []string{"release 2"}, log.take())
		fourth := openCall(t, tx)
		first(nil)
		fourth(nil)
		assert.Equal(t, []string{"set 2", "release 1"}, log.take())
	})
}

func TestFailedCallUndoesOnlyItsOwnDepth(t *testing.T) {
	inLoggedTransaction(t, func(tx *gorm.DB, log *savepointLog) {
		first, second := openCall(t, tx), openCall(t, tx)
		first(nil)
		second(errors.New("declined"))
		openCall(t, tx)(nil)
		assert.Equal(t, []string{"set 1", "set 2", "undo 2", "release 1", "set 1", "release 1"}, log.take())
	})
}
