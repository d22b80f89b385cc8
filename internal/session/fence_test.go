package session_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// primary connects to whichever database is the primary now, as a host name does.
type primary struct {
	driver   driver.Driver
	database atomic.Pointer[testdb.Database]
}

func (p *primary) Driver() driver.Driver { return p.driver }

func (p *primary) Connect(context.Context) (driver.Conn, error) {
	return p.driver.Open(p.database.Load().DSN)
}

func TestFenceAfterASwitchoverThatLeavesConnectionsOpen(t *testing.T) {
	each(t, func(w *world) {
		p := &primary{driver: w.pool(w.rival).Driver()}
		p.database.Store(testdb.New(w, w.Engine))
		pool := sql.OpenDB(p)
		pool.SetMaxIdleConns(0)
		w.Cleanup(func() { _ = pool.Close() })
		db, err := gorm.Open(map[testdb.Engine]gorm.Dialector{
			testdb.Postgres: postgres.New(postgres.Config{Conn: pool}),
			testdb.MySQL:    mysql.New(mysql.Config{Conn: pool}),
		}[w.Engine], &gorm.Config{Logger: logger.Discard})
		require.NoError(w, err)
		deposed := w.lock(w.use(db), "leader")
		require.NoError(w, db.WithContext(deposed.Context()).Transaction(applock.Fence))
		// This one has the companion on the old primary.
		open := db.WithContext(deposed.Context()).Begin()
		defer open.Rollback()
		require.NoError(w, applock.Fence(open))

		p.database.Store(w.Database)
		w.lock(w.rival, "leader")
		assert.ErrorIs(w, db.WithContext(deposed.Context()).Transaction(applock.Fence), applock.ErrLockLost)
		assert.ErrorIs(w, context.Cause(deposed.Context()), applock.ErrLockLost)
	}, testdb.Postgres, testdb.MySQL)
}

func TestTransactionThatEndsInsideFenceLosesNoLock(t *testing.T) {
	each(t, func(w *world) {
		h := w.lock(w.db, "leader")
		_, resume := w.startPaused(w.Context(), "other") // Fence confirms after this
		tx := w.db.WithContext(h.Context()).Begin()
		fenced := start(func() error { return applock.Fence(tx) })
		w.await("the companion", func() bool {
			ended, cancel := context.WithCancel(w.Context())
			cancel() // for this process's records alone
			infos, _ := applock.Inspect(w.db.WithContext(ended), "leader:%fence")
			return len(infos) == 1 && infos[0].Granted
		})
		require.NoError(w, tx.Session(&gorm.Session{}).Rollback().Error)
		resume()
		assert.ErrorIs(w, <-fenced, applock.ErrNoTransaction)
		assert.NoError(w, h.Release())
	}, servers...)
}
