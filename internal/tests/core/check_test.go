package core_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestCheckRefusesAServerThatGrantsEverybody(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Exec("CREATE FUNCTION public.pg_try_advisory_xact_lock(bigint) RETURNS boolean LANGUAGE sql AS 'SELECT true'").Error)
		w.DSN += "&search_path=public,pg_catalog"
		db := w.Pool()
		assert.ErrorIs(w, applock.Check(db), applock.ErrUnsupported)
		assert.ErrorContains(w, applock.Check(w.Begin(db)), "excludes nobody")
	}, testdb.Postgres)
}

func TestCheckRefusesASQLServerThatGrantsEverybody(t *testing.T) {
	w, _ := world.Scripted(t, nil)
	assert.ErrorContains(t, applock.Check(w.DB), "excludes nobody")
}

func TestCheckReportsATimeout(t *testing.T) {
	w, _ := world.Scripted(t, map[string]tdspeer.Reply{"sp_getapplock": world.Code(-1)})
	assert.ErrorIs(t, applock.Check(w.DB), applock.ErrTimeout)
}

func TestCheckPassesOnSmallPools(t *testing.T) {
	world.Each(t, func(w *world.World) {
		for size := 1; size <= 2; size++ {
			world.SQLDB(w, w.DB).SetMaxOpenConns(size)
			assert.NoError(w, applock.Check(w.DB))
			assert.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error { return applock.Check(tx) }))
		}
	})
}

func TestCheckDoesNotTakeSilenceForARefusal(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Exec("CREATE SEQUENCE calls; CREATE FUNCTION public.pg_try_advisory_xact_lock(bigint) RETURNS boolean LANGUAGE plpgsql AS "+
			"$$ BEGIN IF nextval('calls') = 2 THEN PERFORM pg_sleep(60); END IF; RETURN true; END $$").Error)
		w.DSN += "&search_path=public,pg_catalog"
		assert.ErrorContains(w, applock.Check(w.Pool()), "did not answer")
	}, testdb.Postgres)
}
