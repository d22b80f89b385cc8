package applock_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
)

func TestCheckRefusesAServerThatGrantsEverybody(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, w.db.Exec("CREATE FUNCTION public.pg_try_advisory_xact_lock(bigint) RETURNS boolean LANGUAGE sql AS 'SELECT true'").Error)
		w.DSN += "&search_path=public,pg_catalog"
		db := w.pool()
		assert.ErrorIs(w, applock.Check(db), applock.ErrUnsupported)
		assert.ErrorContains(w, applock.Check(w.begin(db)), "excludes nobody")
	}, testdb.Postgres)
}

func TestCheckRefusesASQLServerThatGrantsEverybody(t *testing.T) {
	w, _ := scripted(t, nil)
	assert.ErrorContains(t, applock.Check(w.db), "excludes nobody")
}

func TestCheckReportsATimeout(t *testing.T) {
	w, _ := scripted(t, map[string]tdspeer.Reply{"sp_getapplock": code(-1)})
	assert.ErrorIs(t, applock.Check(w.db), applock.ErrTimeout)
}

func TestCheckPassesOnSmallPools(t *testing.T) {
	each(t, func(w *world) {
		for size := 1; size <= 2; size++ {
			sqlDB(w, w.db).SetMaxOpenConns(size)
			assert.NoError(w, applock.Check(w.db))
			assert.NoError(w, w.db.Transaction(func(tx *gorm.DB) error { return applock.Check(tx) }))
		}
	})
}

func TestCheckDoesNotTakeSilenceForARefusal(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, w.db.Exec("CREATE SEQUENCE calls; CREATE FUNCTION public.pg_try_advisory_xact_lock(bigint) RETURNS boolean LANGUAGE plpgsql AS "+
			"$$ BEGIN IF nextval('calls') = 2 THEN PERFORM pg_sleep(60); END IF; RETURN true; END $$").Error)
		w.DSN += "&search_path=public,pg_catalog"
		assert.ErrorContains(w, applock.Check(w.pool()), "did not answer")
	}, testdb.Postgres)
}
