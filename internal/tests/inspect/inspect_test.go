package inspect_test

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
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestInspectShowsHoldersAndWaiters(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no sys.dm_tran_locks")
		var waiters []<-chan error
		require.NoError(w, applock.WithAppLock(w.DB, "invoice:1", func(tx *gorm.DB) error {
			for range 3 {
				waiters = append(waiters, world.Start(func() error { return applock.WithAppLock(w.DB, "invoice:1", world.Nothing) }))
			}
			w.AwaitWaiters(w.DB, "invoice:1", 3)
			local, err := applock.Inspect(w.DB, "invoice:1")
			require.NoError(w, err)
			assert.True(w, local[0].Granted)
			assert.Contains(w, fmt.Sprintf("%+v", local), "Granted:true Owner:Transaction Local:true")
			if w.Engine == testdb.SQLite {
				assert.Len(w, local, 4)
				return nil
			}

			w.AwaitServerWaiters(1)
			infos, err := applock.Inspect(w.Rival, "invoice:1", "invoice:2")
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
		require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error { return applock.Acquire(tx, []string{"invoice:1"}) }))
		infos, err := applock.Inspect(w.DB, "invoice:1")
		require.NoError(w, err)
		assert.Empty(w, infos)
	})
}

func TestInspectListsEveryLockOfTheDatabase(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no sys.dm_tran_locks")
		listAllLocks(w)
		elsewhere := world.New(w.T, testdb.New(w.T, w.Engine))
		elsewhere.Hold(elsewhere.DB, "b")
		release := w.Hold(w.DB, "b")
		w.Hold(w.DB, "uncontended")
		done := world.Start(func() error { return applock.WithAppLocks(w.DB, []string{"a", "b", "c"}, world.Nothing) })
		w.AwaitServerWaiters(1)

		infos, err := applock.Inspect(w.Rival)
		require.NoError(w, err)
		want := []applock.LockInfo{listed(w, "a", true), listed(w, "b", true), listed(w, "b", false), listed(w, "uncontended", true)}
		for i := range want {
			if w.Engine != testdb.SQLServer {
				want[i].Resource = want[i].Key
			}
		}
		assert.ElementsMatch(w, summaries(want), summaries(infos))
		release()
		require.NoError(w, <-done)
	}, world.Servers...)
}

func summaries(infos []applock.LockInfo) (all []string) {
	for _, info := range infos {
		all = append(all, fmt.Sprint(info.Resource, " ", info.Key, " ", info.SessionID, info.Granted, info.Local))
	}
	return all
}

// listAllLocks installs the plugin without which MariaDB cannot list locks.
func listAllLocks(w *world.World) {
	if w.MariaDB {
		installLockInfo.Do(func() { require.NoError(w, w.Rival.Exec("INSTALL SONAME 'metadata_lock_info'").Error) })
	}
}

var installLockInfo sync.Once

func TestInspectListsContendedLocksWhereMariaDBCannotListAll(t *testing.T) {
	t.Parallel()
	w := world.New(t, testdb.NewPrivate(t, testdb.MySQL))
	release := w.Hold(w.DB, "contended")
	w.Hold(w.DB, "uncontended")
	done := world.Start(func() error { return applock.WithAppLock(w.DB, "contended", world.Nothing) })
	holder, waiter := listed(w, "contended", true), listed(w, "contended", false)
	holder.Resource, waiter.Resource = holder.Key, holder.Key

	infos, err := applock.Inspect(w.Rival)
	assert.ErrorContains(w, err, "INSTALL SONAME 'metadata_lock_info'")
	assert.Equal(w, summaries([]applock.LockInfo{holder, waiter}), summaries(infos))
	release()
	require.NoError(w, <-done)
}

func TestInspectWithNoNamesKnowsThePoolsOwn(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no sys.dm_tran_locks")
		listAllLocks(w)
		w.Hold(w.DB, "a")
		infos, err := applock.Inspect(w.DB)
		require.NoError(w, err)
		require.Len(w, infos, map[bool]int{true: 1, false: 2}[w.Engine == testdb.SQLite])
		for _, info := range infos {
			assert.Equal(w, "a", info.Resource)
		}
	})
}

func TestInspectShowsASessionLocksAge(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("has no sys.dm_tran_locks")
		listAllLocks(w)
		began := time.Now()
		held, err := applock.LockSession(w.DB, "job", applock.Heartbeat(time.Second))
		require.NoError(w, err)
		defer func() { _ = held.Release() }()
		w.Await("an age of several heartbeats", func() bool { return listed(w, "job", true).Age >= 3*time.Second })
		assert.Less(w, listed(w, "job", true).Age, time.Since(began)+time.Second)
		infos, err := applock.Inspect(w.Rival)
		require.NoError(w, err)
		require.Len(w, infos, 1)

		require.NoError(w, held.Release())
		if w.Engine == testdb.MySQL {
			var left int
			require.NoError(w, w.DB.Raw("SELECT RELEASE_ALL_LOCKS()").Scan(&left).Error)
			assert.Zero(w, left)
		}
	}, world.Servers...)
}

func TestInspectListsTheLocksOfOtherPrograms(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.Begin(w.DB).Exec("SELECT pg_advisory_xact_lock(-5), pg_advisory_xact_lock(7, -1)").Error)
		infos, err := applock.Inspect(w.Rival)
		require.NoError(w, err)
		require.Len(w, infos, 2)
		assert.Equal(w, []string{"-5", "7,-1"}, []string{infos[0].Resource, infos[1].Resource})
		assert.NoError(w, applock.Terminate(w.Rival, infos[1]))
	}, testdb.Postgres)
}

func TestInspectNamesTheMissingGrant(t *testing.T) {
	world.Each(t, func(w *world.World) {
		listAllLocks(w)
		w.Hold(w.Rival, "a")
		switchToPlainUser(w)
		grant := map[testdb.Engine]string{testdb.Postgres: "pg_read_all_stats", testdb.MySQL: "PROCESS"}[w.Engine]

		infos, err := applock.Inspect(w.Pool(), "a")
		assert.ErrorContains(w, err, grant)
		require.Len(w, infos, 1)
		assert.NotZero(w, infos[0].SessionID)
		_, err = applock.Inspect(w.Pool())
		assert.ErrorContains(w, err, grant)
	}, testdb.Postgres, testdb.MySQL)
}

// switchToPlainUser has later pools log in as a new user with no privileges.
func switchToPlainUser(w *world.World) (user string) {
	user = w.Rival.Migrator().CurrentDatabase()
	if w.Engine == testdb.Postgres {
		require.NoError(w, w.Rival.Exec("CREATE USER "+user+" PASSWORD 'test'").Error)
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

func administer(w *world.World, format, name string) error {
	_, err := world.SQLDB(w, w.Rival).Exec(fmt.Sprintf(format, name))
	return err
}
