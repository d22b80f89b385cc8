package outbox_test

import (
	"context"
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

func addAfter(db *gorm.DB, delay time.Duration, msgs ...outbox.Message) error {
	return db.Transaction(func(tx *gorm.DB) error { return outbox.AddAfter(tx, delay, msgs...) })
}

func TestDelayKeepsTimeAndOrder(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		const delay = 400 * time.Millisecond
		db, in, began := open(t, d), newInbox(), time.Now()
		add(t, db, outbox.Message{ID: "k1", Key: "k"}, outbox.Message{ID: "k2", Key: "k"})
		require.NoError(t, addAfter(db, delay, outbox.Message{ID: "k3", Key: "k", Topic: "late"}, outbox.Message{ID: "no key", Topic: "late"}))
		add(t, db, outbox.Message{ID: "k4", Key: "k", Topic: "late"})
		require.NoError(t, addAfter(db, time.Nanosecond, outbox.Message{ID: "k5", Key: "k", Topic: "late"}))
		require.NoError(t, addAfter(db, math.MaxInt64, outbox.Message{Key: "never"}, outbox.Message{}))
		add(t, db, outbox.Message{Key: "never"})
		require.NoError(t, addAfter(db, -time.Hour, outbox.Message{ID: "overdue"}))

		stop := start(t, db, func(ctx context.Context, m outbox.Message) error {
			if m.Topic == "late" {
				assert.GreaterOrEqual(t, time.Since(began), delay, m.ID)
			}
			return in.deliver(ctx, m)
		})
		byKey := map[string][]string{}
		for range 7 {
			m := receive(t, in)
			byKey[m.Key] = append(byKey[m.Key], m.ID)
		}
		require.Equal(t, []string{"k1", "k2", "k3", "k4", "k5"}, byKey["k"])
		require.ElementsMatch(t, []string{"overdue", "no key"}, byKey[""])
		awaitBacklog(t, db, 3, 0)
		stop()
		require.Empty(t, in)
	})
}

func TestAgeLeavesOutTheDelay(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		require.NoError(t, addAfter(db, 3*time.Hour, outbox.Message{Key: "k"}, outbox.Message{}))
		add(t, db, outbox.Message{Key: "k"})
		ageAfterTwoMoreHours := func() time.Duration {
			require.NoError(t, db.Exec("UPDATE applock_outbox SET created_at = created_at - 7200000, due_at = due_at - 7200000").Error)
			stats, err := outbox.Backlog(db)
			require.NoError(t, err)
			return stats.Age.Round(time.Hour)
		}
		require.Zero(t, ageAfterTwoMoreHours())
		require.Equal(t, time.Hour, ageAfterTwoMoreHours())

		require.NoError(t, db.Exec("DELETE FROM applock_outbox").Error)
		require.NoError(t, addAfter(db, 3*time.Hour, outbox.Message{}))
		add(t, db, outbox.Message{})
		require.Equal(t, 2*time.Hour, ageAfterTwoMoreHours(), "a message without a key waits for none")
	})
}

func TestDelayedKeysAddNoRoundTrips(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		require.NoError(t, addAfter(db, time.Hour, numbered("a", 1500, 1)...))
		add(t, db, outbox.Message{Key: "z"})
		proxied, proxy := d.Proxied(t)
		remote := proxied.Open(t)
		before := proxy.RoundTrips()
		drain(t, remote, 1, func() {}, outbox.PollInterval(time.Hour))
		require.Less(t, proxy.RoundTrips()-before, int64(20))
	}, testdb.Postgres, testdb.MySQL)
}

// Release 27e5a04 knows nothing of not_before. It takes the first row of a key with
// delivered_at = 0 for its head, and claims that at due_at.
func TestDelayedRowIsAPendingRowOfTheRelease(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, due := open(t, d), time.Now().Add(time.Hour).UnixMilli()
		require.NoError(t, addAfter(db, time.Hour, outbox.Message{Key: "k"}))
		var dueAt, createdAt int64
		require.NoError(t, db.Raw("SELECT due_at, created_at FROM applock_outbox WHERE delivered_at = 0 AND lease IS NULL AND attempts = 0 AND msg_key = ?", []byte("k")).Row().Scan(&dueAt, &createdAt))
		require.InDelta(t, due, dueAt, 60_000)
		require.Equal(t, dueAt, createdAt)
	})
}

// warnings is a logger that keeps them.
type warnings struct {
	logger.Interface
	text strings.Builder
}

func (w *warnings) Warn(_ context.Context, format string, args ...any) {
	fmt.Fprintf(&w.text, format, args...)
}

func TestUpgrade(t *testing.T) {
	for name, upgrade := range map[string]func(*testing.T, *testdb.Database){
		"Migrate": func(t *testing.T, d *testdb.Database) {
			var replicas sync.WaitGroup
			for range 4 {
				db := d.Open(t)
				replicas.Go(func() { assert.NoError(t, outbox.Migrate(db)) })
			}
			replicas.Wait()
		},
		"by hand": func(t *testing.T, d *testdb.Database) {
			statements, err := outbox.UpgradeDDL(string(d.Engine))
			require.NoError(t, err)
			for _, statement := range statements {
				require.NoError(t, d.Open(t).Exec(statement).Error)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			testdb.Each(t, func(t *testing.T, d *testdb.Database) {
				createReleased(t, d, "v1")
				db, in := d.Open(t), newInbox()
				require.ErrorContains(t, addAfter(db, time.Hour, outbox.Message{}), "Migrate or UpgradeDDL")
				add(t, db, append(numbered("k", 2, 3), outbox.Message{})...)
				stop := start(t, db, in.deliver)
				in.ids(t, 7)
				awaitBacklog(t, db, 0, 0)

				upgrade(t, d)
				require.NoError(t, addAfter(db, time.Hour, outbox.Message{Key: "k"}))
				require.NoError(t, addAfter(db, time.Millisecond, outbox.Message{ID: "to the running relay"}))
				require.Equal(t, "to the running relay", receive(t, in).ID)
				stop()
				require.NoError(t, addAfter(db, time.Millisecond, outbox.Message{ID: "to the next"}))
				start(t, db, in.deliver)
				require.Equal(t, "to the next", receive(t, in).ID)
			})
		})
	}
}

// A relay that runs only while its process is the leader starts many times on one pool.
func TestRelayStartsAgainAfterTheUpgrade(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		createReleased(t, d, "v1")
		admin, db, in := d.Open(t), d.Open(t, &gorm.Config{PrepareStmt: true}), newInbox()
		for range 2 {
			add(t, admin, outbox.Message{Key: "k"})
			stop := start(t, db, in.deliver, outbox.OnError(func(err error) { t.Error(err) }))
			receive(t, in)
			stop()
			require.NoError(t, outbox.Migrate(admin))
		}
	})
}

func TestUpgradeGivesWayToAnOpenTransaction(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		if d.Babelfish {
			t.Skip("Babelfish ignores LOCK_TIMEOUT for DDL")
		}
		createReleased(t, d, "v1")
		log := &warnings{Interface: logger.Discard}
		db := d.Open(t, &gorm.Config{Logger: log})
		pool, err := db.DB()
		require.NoError(t, err)
		pool.SetMaxOpenConns(1)
		limit := func() (setting string) {
			require.NoError(t, db.Raw(map[testdb.Engine]string{
				testdb.Postgres: "SHOW lock_timeout", testdb.MySQL: "SELECT @@lock_wait_timeout", testdb.SQLServer: "SELECT @@LOCK_TIMEOUT",
			}[d.Engine]).Row().Scan(&setting))
			return setting
		}
		before := limit()
		long := d.Open(t).Begin()
		defer long.Rollback()
		require.NoError(t, outbox.Add(long, outbox.Message{}))

		require.NoError(t, outbox.Migrate(db))
		require.Contains(t, log.text.String(), "AddAfter will fail")
		require.Equal(t, before, limit())
		require.NoError(t, long.Commit().Error)
		require.NoError(t, outbox.Migrate(db))
		require.NoError(t, addAfter(db, time.Hour, outbox.Message{}))
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}
