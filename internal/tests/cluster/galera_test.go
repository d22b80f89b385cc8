package cluster_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestGaleraNeedsSingleWriter(t *testing.T) {
	t.Parallel()
	galera := testdb.NewGalera(t)
	w := world.New(t, galera.Nodes[1])
	w.CreateCounter()
	assertRefused(w, w.DB, "SingleWriter", "LockTable")
	assert.ErrorIs(w, applock.Lead(w.DB, "leader", func(context.Context) error { return w.MustNotRun(nil) }), applock.ErrUnsupported)

	db := w.Pool(applock.SingleWriter())
	require.NoError(w, applock.Check(db))
	world.InParallel(3, func(int) {
		db := w.Pool(applock.SingleWriter())
		for range 10 {
			assert.NoError(w, applock.WithAppLock(db, "a", world.Increment))
		}
	})
	assert.Equal(w, 30, w.Total())
	require.NoError(w, applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
		require.NoError(w, tx.Take(&world.Counter{}).Error)
		return w.Rival.Exec("SELECT * FROM counters FOR UPDATE NOWAIT").Error // its reads lock no rows
	}))

	term := receive(w, "a leader", candidate(w, db))
	galera.Isolate(w, 1)
	receive(w, "the leader to stop", term.Done())
	assert.ErrorContains(w, applock.WithSessionLock(db, "a", func(context.Context) error { return w.MustNotRun(nil) }), "wsrep_ready")
	assert.Error(w, applock.WithAppLock(db, "a", w.MustNotRun))
}

func TestServersThatOnlySpeakMySQLsProtocolAreRefused(t *testing.T) {
	t.Parallel()
	d := testdb.NewPrivate(t, testdb.MySQL)
	d.Reconfigure(t, "--version=8.0.11-TiDB-v8.5.0")
	w := world.New(t, d)
	assertRefused(w, w.DB, "TiDB", "LockTable")
}
