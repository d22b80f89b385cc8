package core_test

import (
	"database/sql"
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	mssql "github.com/microsoft/go-mssqldb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func kinds(peer *tdspeer.Peer) string {
	var all []string
	for _, r := range peer.Requests() {
		all = append(all, map[tdspeer.Kind]string{tdspeer.Statement: "statement", tdspeer.Begin: "begin", tdspeer.Commit: "commit", tdspeer.Rollback: "rollback"}[r.Kind])
	}
	return strings.Join(all, " ")
}

func lockList(r tdspeer.Request) string { return strings.TrimRight(r.Params["p1"].(string), " ") }

// These tests run the real go-mssqldb against a scripted peer, so they need no server.

func TestSQLServerParameters(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	require.NoError(t, applock.WithAppLocks(w.DB, []string{"b 🔒", "a'|~"}, world.Nothing,
		applock.Update, applock.Also("c", applock.IntentShared), applock.Principal("billing"), applock.Timeout(time.Hour)))
	require.Equal(t, "begin statement commit", kinds(peer))
	sent := peer.Requests()[1]
	assert.Equal(t, "21billing|a'~!~-|21billing|b 🔒|31billing|c|", lockList(sent))
	assert.EqualValues(t, 3, sent.Params["p2"])
	assert.Equal(t, "Transaction", sent.Params["p3"])
	assert.InDelta(t, time.Hour.Milliseconds(), sent.Params["p4"], float64(world.Patience.Milliseconds()))
	assert.NotContains(t, sent.SQL, "billing")

	for timeout, want := range map[time.Duration]int64{0: 0, applock.Forever: -1, 1<<63 - 1: -1} {
		require.NoError(t, applock.WithAppLock(w.DB, "invoice:"+strconv.Itoa(int(timeout)), world.Nothing, applock.Timeout(timeout)))
		last := peer.Requests()[len(peer.Requests())-2]
		assert.Equal(t, want, last.Params["p4"])
		assert.Equal(t, []string{sent.SQL, sent.Declarations}, []string{last.SQL, last.Declarations}, "one cached plan serves both")
	}
}

func TestSQLServerTakesAThousandNamesInOneRoundTrip(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	require.NoError(t, applock.WithAppLocks(w.DB, world.Numbered(1000), world.Nothing))
	require.Equal(t, "begin statement commit", kinds(peer))
	assert.Equal(t, 2000, strings.Count(lockList(peer.Requests()[1]), "|"))
}

func TestSQLServerRefusals(t *testing.T) {
	for name, c := range map[string]struct {
		reply tdspeer.Reply
		want  error
		code  int
	}{
		"timeout":           {world.Code(-1), applock.ErrTimeout, -1},
		"cancelled":         {world.Code(-2), applock.ErrCanceled, -2},
		"deadlock":          {world.Code(-3), applock.ErrDeadlock, -3},
		"bad call":          {world.Code(-999), applock.ErrInvalid, -999},
		"replica":           {world.Code(-1000), applock.ErrUnsupported, -999},
		"unknown refusal":   {world.Code(-7), applock.ErrInvalid, -7},
		"unknown grant":     {world.Code(7), applock.ErrInvalid, -999},
		"no code":           {tdspeer.Reply{}, applock.ErrInvalid, -999},
		"NULL code":         {tdspeer.Reply{Out: map[string]any{"code": nil}}, applock.ErrInvalid, -999},
		"unknown principal": {tdspeer.Reply{Errors: []int32{1202}, Out: world.Code(-999).Out}, applock.ErrInvalid, -999},
		"1205 then 266":     {tdspeer.Reply{Errors: []int32{1205, 266}, RolledBack: true}, applock.ErrDeadlock, -3},
		"grant with error":  {tdspeer.Reply{Errors: []int32{50000}, Out: world.Code(0).Out}, nil, -999},
		"dropped":           {tdspeer.Reply{Drop: true}, nil, -999},
	} {
		t.Run(name, func(t *testing.T) {
			w, peer := world.Scripted(t, map[string]tdspeer.Reply{"sp_getapplock": c.reply})
			err := applock.WithAppLock(w.DB, "a", w.MustNotRun)
			var refusal *applock.Error
			require.ErrorAs(t, err, &refusal)
			assert.Equal(t, c.code, refusal.Code)
			if c.want != nil {
				assert.ErrorIs(t, err, c.want)
			}
			assert.NotContains(t, kinds(peer), "commit")
		})
	}
}

func TestSQLServerGrantAfterWait(t *testing.T) {
	w, _ := world.Scripted(t, map[string]tdspeer.Reply{"sp_getapplock": world.Code(1)})
	var events world.Recorder
	require.NoError(t, applock.WithAppLock(w.DB, "a", world.Nothing, applock.Observe(&events)))
	assert.Equal(t, applock.OutcomeGrantedAfterWait, events.Of(applock.EventResult)[0].Outcome)
}

func TestSQLServerReleasesTheNamesBeforeARefusal(t *testing.T) {
	w, peer := world.Scripted(t, map[string]tdspeer.Reply{"sp_getapplock": {Out: map[string]any{"code": -1, "at": 2}}})
	err := applock.Acquire(w.Begin(w.DB), []string{"a", "b", "c", "d"})
	assert.ErrorIs(t, err, applock.ErrTimeout)
	assert.ErrorContains(t, err, `"c"`)
	require.Equal(t, "begin statement statement", kinds(peer))
	assert.Contains(t, peer.Requests()[2].SQL, "sp_releaseapplock")
	assert.Equal(t, "01public|a|01public|b|", lockList(peer.Requests()[2]))
}

func TestSQLServerReleaseAndHeld(t *testing.T) {
	w, _ := world.Scripted(t, map[string]tdspeer.Reply{
		"sp_releaseapplock":        world.Code(-999),
		"SET @mode = APPLOCK_MODE": {Out: map[string]any{"mode": "UpdateIntentExclusive"}},
	})
	tx := w.Begin(w.DB)
	assert.ErrorIs(t, applock.Release(tx, "a"), applock.ErrNotHeld)
	assert.Equal(t, applock.UpdateIntentExclusive, w.Held(tx, "a"))
}

func TestSQLServerReleaseOfANameNotHeldRaisesNoError(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, tx.Exec("SET XACT_ABORT ON").Error)
			assert.ErrorIs(w, applock.Release(tx, "a"), applock.ErrNotHeld)
			return world.Increment(tx)
		}))
		assert.Equal(w, 1, w.Total())
	}, testdb.SQLServer)
}

func TestSQLServerErrorOfCommitIsUnknownUnlessItProvesARollback(t *testing.T) {
	for name, c := range map[string]struct {
		reply   tdspeer.Reply
		unknown bool
	}{
		"Azure failover":       {tdspeer.Reply{Errors: []int32{40197}}, true},
		"Azure replica failed": {tdspeer.Reply{Errors: []int32{40143}}, true},
		"ServerError":          {tdspeer.Reply{Errors: []int32{1205}, Fatal: true}, true},
		"uncommittable":        {tdspeer.Reply{Errors: []int32{3930}}, false},
	} {
		t.Run(name, func(t *testing.T) {
			w, peer := world.Scripted(t, nil)
			peer.AnswerNextCommit(c.reply)
			err := applock.WithAppLock(w.DB, "a", world.Nothing, applock.Retry(3))
			require.Error(t, err)
			assert.Equal(t, c.unknown, errors.Is(err, applock.ErrCommitUnknown), err)
			assert.Equal(t, c.reply.Fatal, errors.As(err, new(mssql.ServerError)))
			assert.Equal(t, "begin statement commit", kinds(peer))
		})
	}
}

func TestSQLServerRollbackUnderFnStoresNothing(t *testing.T) {
	w, peer := world.Scripted(t, map[string]tdspeer.Reply{"UPDATE first": {Errors: []int32{1205}, RolledBack: true}})
	err := applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
		tx.Exec("UPDATE first SET n = 1")
		tx.Exec("UPDATE second SET n = 1")
		return nil
	})
	require.Error(t, err)
	assert.ErrorIs(t, err, applock.ErrCommitUnknown, "the driver says the same if fn has committed in SQL")
	assert.Equal(t, "begin statement statement", kinds(peer))
}

func TestSQLServerRetriesARowDeadlock(t *testing.T) {
	w, peer := world.Scripted(t, map[string]tdspeer.Reply{"UPDATE": {Errors: []int32{1205, 266}, RolledBack: true}})
	require.Error(t, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error { return tx.Exec("UPDATE t SET n = 1").Error }, applock.Retry(1)))
	assert.Equal(t, "begin statement statement begin statement statement", kinds(peer))
}

func TestSQLServerUnansweredCommitIsNotRetried(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	peer.AnswerNextCommit(tdspeer.Reply{Drop: true})
	assert.ErrorIs(t, applock.WithAppLock(w.DB, "a", world.Nothing, applock.Retry(3)), applock.ErrCommitUnknown)
	assert.Equal(t, "begin statement commit", kinds(peer))
}

func TestSQLServerIsolationDoesNotOutliveTheCall(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	require.NoError(t, applock.WithAppLock(w.DB, "a", world.Nothing, applock.Isolation(sql.LevelSerializable)))
	require.Equal(t, "begin statement commit statement", kinds(peer))
	assert.Contains(t, peer.Requests()[3].SQL, "ISOLATION LEVEL READ COMMITTED")
}

func TestSQLServerFailedSavepointRollbackEndsTheTransaction(t *testing.T) {
	w, peer := world.Scripted(t, map[string]tdspeer.Reply{"ROLLBACK TRANSACTION applock_": {Errors: []int32{3931}}})
	tx := w.Begin(w.DB)
	assert.Same(t, world.ErrBoom, applock.WithAppLock(tx, "a", func(*gorm.DB) error { return world.ErrBoom }))
	assert.Error(t, tx.Commit().Error)
	assert.Equal(t, "begin statement statement statement rollback", kinds(peer))
}

func TestSQLServerInspectNamesTheGrant(t *testing.T) {
	w, peer := world.Scripted(t, map[string]tdspeer.Reply{"dm_tran_locks": {Errors: []int32{300, 297}}})
	_, err := applock.Inspect(w.DB, "invoice:1", strings.Repeat("x", 40))
	assert.ErrorContains(t, err, "VIEW SERVER STATE")
	assert.Equal(t, "invoice:1]:(", peer.Requests()[0].Params["p2"])
	assert.Equal(t, strings.Repeat("x", 32), peer.Requests()[1].Params["p2"])
}

func TestSQLServerNeverReleasesTheLockThatProtectsFn(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	require.NoError(t, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
		require.NoError(t, applock.Acquire(tx, []string{"a"}))
		require.NoError(t, applock.Release(tx, "a"))
		assert.ErrorIs(t, applock.Release(tx, "a"), applock.ErrNotHeld)
		return nil
	}))
	for _, sent := range peer.Requests() {
		assert.NotContains(t, sent.SQL, "sp_releaseapplock")
	}
}
