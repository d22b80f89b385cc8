package applock_test

import (
	"fmt"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestInspectShowsHoldersAndWaiters(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no sys.dm_tran_locks")
		var waiters []<-chan error
		require.NoError(w, applock.WithAppLock(w.db, "invoice:1", func(tx *gorm.DB) error {
			for range 3 {
				waiters = append(waiters, start(func() error { return applock.WithAppLock(w.db, "invoice:1", nothing) }))
			}
			w.awaitWaiters(w.db, "invoice:1", 3)
			local, err := applock.Inspect(w.db, "invoice:1")
			require.NoError(w, err)
			assert.True(w, local[0].Granted)
			assert.Contains(w, fmt.Sprintf("%+v", local), "Granted:true Owner:Transaction Local:true")
			if w.Engine == testdb.SQLite {
				assert.Len(w, local, 4)
				return nil
			}

			w.awaitServerWaiters(1)
			infos, err := applock.Inspect(w.rival, "invoice:1", "invoice:2")
			require.NoError(w, err)
			require.Len(w, infos, 2)
			assert.Equal(w, w.SessionID(w, tx.Statement.ConnPool), infos[0].SessionID)
			assert.NotEmpty(w, infos[0].Host)
			for i, info := range infos {
				assert.Equal(w, "invoice:1", info.Resource)
				assert.Equal(w, applock.Exclusive, info.Mode)
				assert.Equal(w, i == 0, info.Granted)
				assert.False(w, info.Local || info.Inexact)
			}
			return nil
		}))
		for _, waiter := range waiters {
			require.NoError(w, <-waiter)
		}
		require.NoError(w, w.db.Transaction(func(tx *gorm.DB) error { return applock.Acquire(tx, []string{"invoice:1"}) }))
		infos, err := applock.Inspect(w.db, "invoice:1")
		require.NoError(w, err)
		assert.Empty(w, infos)
	})
}

func TestInspectListsEveryLockOfTheDatabase(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no sys.dm_tran_locks")
		w.listAllLocks()
		elsewhere := newWorld(w.T, testdb.New(w.T, w.Engine))
		elsewhere.hold(elsewhere.db, "b")
		release := w.hold(w.db, "b")
		w.hold(w.db, "uncontended")
		done := start(func() error { return applock.WithAppLocks(w.db, []string{"a", "b", "c"}, nothing) })
		w.awaitServerWaiters(1)

		infos, err := applock.Inspect(w.rival)
		require.NoError(w, err)
		want := []applock.LockInfo{w.listed("a", true), w.listed("b", true), w.listed("b", false), w.listed("uncontended", true)}
		for i := range want {
			if w.Engine != testdb.SQLServer {
				want[i].Resource = want[i].Key
			}
		}
		assert.ElementsMatch(w, summaries(want), summaries(infos))
		release()
		require.NoError(w, <-done)
	}, servers...)
}

func summaries(infos []applock.LockInfo) (all []string) {
	for _, info := range infos {
		all = append(all, fmt.Sprint(info.Resource, " ", info.Key, " ", info.SessionID, info.Granted, info.Local))
	}
	return all
}

// listAllLocks installs the plugin without which MariaDB cannot list locks.
func (w *world) listAllLocks() {
	if w.MariaDB {
		installLockInfo.Do(func() { require.NoError(w, w.rival.Exec("INSTALL SONAME 'metadata_lock_info'").Error) })
	}
}

var installLockInfo sync.Once

func TestInspectListsContendedLocksWhereMariaDBCannotListAll(t *testing.T) {
	t.Parallel()
	w := newWorld(t, testdb.NewPrivate(t, testdb.MySQL))
	release := w.hold(w.db, "contended")
	w.hold(w.db, "uncontended")
	done := start(func() error { return applock.WithAppLock(w.db, "contended", nothing) })
	holder, waiter := w.listed("contended", true), w.listed("contended", false)
	holder.Resource, waiter.Resource = holder.Key, holder.Key

	infos, err := applock.Inspect(w.rival)
	assert.ErrorContains(w, err, "INSTALL SONAME 'metadata_lock_info'")
	assert.Equal(w, summaries([]applock.LockInfo{holder, waiter}), summaries(infos))
	release()
	require.NoError(w, <-done)
}

func TestInspectWithNoNamesKnowsThePoolsOwn(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no sys.dm_tran_locks")
		w.listAllLocks()
		w.hold(w.db, "a")
		infos, err := applock.Inspect(w.db)
		require.NoError(w, err)
		require.Len(w, infos, map[bool]int{true: 1, false: 2}[w.Engine == testdb.SQLite])
		for _, info := range infos {
			assert.Equal(w, "a", info.Resource)
		}
	})
}

func TestInspectShowsASessionLocksAge(t *testing.T) {
	each(t, func(w *world) {
		w.skipOnBabelfish("has no sys.dm_tran_locks")
		w.listAllLocks()
		began := time.Now()
		held, err := applock.LockSession(w.db, "job", applock.Heartbeat(time.Second))
		require.NoError(w, err)
		defer func() { _ = held.Release() }()
		w.await("an age of several heartbeats", func() bool { return w.listed("job", true).Age >= 3*time.Second })
		assert.Less(w, w.listed("job", true).Age, time.Since(began)+time.Second)
		infos, err := applock.Inspect(w.rival)
		require.NoError(w, err)
		require.Len(w, infos, 1)

		require.NoError(w, held.Release())
		if w.Engine == testdb.MySQL {
			var left int
			require.NoError(w, w.db.Raw("SELECT RELEASE_ALL_LOCKS()").Scan(&left).Error)
			assert.Zero(w, left)
		}
	}, servers...)
}

func TestInspectListsTheLocksOfOtherPrograms(t *testing.T) {
	each(t, func(w *world) {
		require.NoError(w, w.begin(w.db).Exec("SELECT pg_advisory_xact_lock(-5), pg_advisory_xact_lock(7, -1)").Error)
		infos, err := applock.Inspect(w.rival)
		require.NoError(w, err)
		require.Len(w, infos, 2)
		assert.Equal(w, []string{"-5", "7,-1"}, []string{infos[0].Resource, infos[1].Resource})
		assert.NoError(w, applock.Terminate(w.rival, infos[1]))
	}, testdb.Postgres)
}

func TestInspectNamesTheMissingGrant(t *testing.T) {
	each(t, func(w *world) {
		w.listAllLocks()
		w.hold(w.rival, "a")
		w.switchToPlainUser()
		grant := map[testdb.Engine]string{testdb.Postgres: "pg_read_all_stats", testdb.MySQL: "PROCESS"}[w.Engine]

		infos, err := applock.Inspect(w.pool(), "a")
		assert.ErrorContains(w, err, grant)
		require.Len(w, infos, 1)
		assert.NotZero(w, infos[0].SessionID)
		_, err = applock.Inspect(w.pool())
		assert.ErrorContains(w, err, grant)
	}, testdb.Postgres, testdb.MySQL)
}

// switchToPlainUser has later pools log in as a new user with no privileges.
func (w *world) switchToPlainUser() (user string) {
	user = w.rival.Migrator().CurrentDatabase()
	if w.Engine == testdb.Postgres {
		require.NoError(w, w.rival.Exec("CREATE USER "+user+" PASSWORD 'test'").Error)
		u, err := url.Parse(w.DSN)
		require.NoError(w, err)
		u.User = url.UserPassword(user, "test")
		w.DSN = u.String()
	} else {
		for _, host := range []string{"@'%%'", "@localhost"} {
			require.NoError(w, administer(w, "CREATE USER %s"+host+" IDENTIFIED BY 'test'", user))
			require.NoError(w, administer(w, "GRANT SELECT ON %s.* TO %[1]s"+host, user))
		}
		w.Cleanup(func() { assert.NoError(w, administer(w, "DROP USER %s@localhost", user)) })
		w.DSN = user + ":test" + w.DSN[strings.LastIndex(w.DSN, "@"):]
	}
	w.Cleanup(func() { assert.NoError(w, administer(w, "DROP USER %s", user)) })
	return user
}

func administer(w *world, format, name string) error {
	_, err := sqlDB(w, w.rival).Exec(fmt.Sprintf(format, name))
	return err
}
