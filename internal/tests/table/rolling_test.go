package table_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

const (
	kindVariable   = "APPLOCK_WORKER_KIND"
	engineVariable = "APPLOCK_WORKER_ENGINE"
	dsnVariable    = "APPLOCK_WORKER_DSN"
)

var kinds = map[string][]applock.Option{
	"server": nil,
	"both":   {applock.LockTable(""), applock.KeepServerLocks()},
	"table":  {applock.LockTable("")},
}

// holdInProcess holds one name in a fenced transaction and one as a session lock, until its input ends.
func holdInProcess(kind string) (exitCode int) {
	db, err := gorm.Open(testdb.Dialector(testdb.Engine(os.Getenv(engineVariable)), os.Getenv(dsnVariable)), &gorm.Config{Logger: logger.Discard})
	if err == nil {
		err = db.Use(applock.New(append(kinds[kind], applock.Timeout(world.Patience))...))
	}
	var h *applock.Handle
	if err == nil {
		h, err = applock.LockSession(db, "session")
	}
	if err == nil {
		err = applock.WithAppLock(db.WithContext(h.Context()), "transaction", func(tx *gorm.DB) error {
			if err := applock.Fence(tx); err != nil {
				return err
			}
			fmt.Println("held")
			_, err := io.Copy(io.Discard, os.Stdin)
			return err
		})
	}
	if err == nil {
		err = h.Release()
	}
	if err != nil {
		fmt.Println(err)
		return 1
	}
	return 0
}

func TestEachStepOfARollingChangeExcludesTheNext(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		pools := map[string]*gorm.DB{}
		for kind, opts := range kinds {
			pools[kind] = w.Open(w)
			require.NoError(w, pools[kind].Use(applock.New(opts...)))
		}
		busy := func(db *gorm.DB, name string, opts ...applock.Option) bool {
			err := applock.WithAppLock(db, name, world.Nothing, append(opts, world.NoWait)...)
			if err != nil {
				require.ErrorIs(w, err, applock.ErrTimeout)
			}
			return err != nil
		}
		for holder := range kinds {
			worker := exec.Command(os.Args[0])
			worker.Env = append(os.Environ(), kindVariable+"="+holder, engineVariable+"="+string(w.Engine), dsnVariable+"="+w.DSN)
			input, err := worker.StdinPipe()
			require.NoError(w, err)
			output, err := worker.StdoutPipe()
			require.NoError(w, err)
			require.NoError(w, worker.Start())
			said, _ := bufio.NewReader(output).ReadString('\n')
			require.Equal(w, "held\n", said)

			for kind, db := range pools {
				skipsAStep := holder != kind && holder != "both" && kind != "both"
				for _, name := range []string{"session", "transaction"} {
					assert.Equal(w, !skipsAStep, busy(db, name), "%s has %s, and a transaction of %s wants it", holder, name, kind)
					assert.Equal(w, !skipsAStep, leased(w, db, name), "%s has %s, and a session of %s wants it", holder, name, kind)
					assert.False(w, busy(db, name, applock.Slots(2)), "%s has a slot of %s, and %s wants one", holder, name, kind)
					assert.NoError(w, applock.WithSessionLock(db, name, world.Idle, applock.Slots(2)))
				}
			}
			require.NoError(w, input.Close())
			require.NoError(w, worker.Wait())
			for kind, db := range pools {
				assert.NoError(w, applock.WithAppLocks(db, []string{"session", "transaction"}, world.Nothing), "%s after %s", kind, holder)
			}
		}
	}, servers...)
}

func TestBothKindsLoseNoUpdateBesideEither(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.CreateCounter()
		server := w.Open(w)
		require.NoError(w, server.Use(applock.New(applock.Timeout(world.Patience))))
		both := w.Pool(applock.KeepServerLocks())
		for _, other := range []*gorm.DB{server, w.Rival} {
			before := w.Total()
			world.InParallel(4, func(worker int) {
				for range 5 {
					assert.NoError(w, applock.WithAppLock([]*gorm.DB{both, other}[worker%2], "counter", world.Increment, world.RepeatableRead))
				}
			})
			assert.Equal(w, 20, w.Total()-before)
		}
		require.NoError(w, both.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, applock.Acquire(tx, []string{"a"}))
			return applock.Acquire(tx, []string{"a", "b"})
		}))
		assert.NoError(w, applock.WithAppLocks(server, []string{"a", "b"}, world.Nothing, world.NoWait))
	})
}

func TestBothKindsReadWhatAHolderWithoutTheTableCommitted(t *testing.T) {
	world.EachWithTable(t, func(w *world.World) {
		w.CreateCounter()
		server := w.Open(w)
		require.NoError(w, server.Use(applock.New()))
		w.Wrap = world.EarlySnapshot
		both := w.Pool(applock.KeepServerLocks())
		w.AwaitFree("counter") // or the waiter would begin again, for its new row
		var waiter <-chan error
		require.NoError(w, applock.WithAppLock(server, "counter", func(tx *gorm.DB) error {
			waiter = world.Start(func() error { return applock.WithAppLock(both, "counter", world.Increment) })
			w.Await("a waiter for the server's lock", func() bool { return w.Database.Waiters(w) == 1 })
			return world.Increment(tx)
		}))
		require.NoError(w, <-waiter)
		assert.Equal(w, 2, w.Total())
	}, testdb.MySQL)
}
