package outbox_test

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

// drain runs a relay until it has delivered and recorded n messages.
// It calls midway in one of the deliveries.
func drain(tb testing.TB, db *gorm.DB, n int, midway func(), opts ...outbox.Option) {
	var count atomic.Int64
	done := make(chan struct{})
	stop := run(tb, outbox.NewRelay(db, func(context.Context, outbox.Message) error {
		switch int(count.Add(1)) {
		case n:
			close(done)
		case n / 2:
			midway()
		}
		return nil
	}, append(opts, outbox.OnError(func(err error) { tb.Error(err) }))...))
	<-done
	stop()
}

func TestRoundTripsPerMessage(t *testing.T) { requireRoundTrips(t, numbered("k", 500, 4), 0.1) }

func TestRoundTripsForOneKey(t *testing.T) { requireRoundTrips(t, numbered("k", 1, 1000), 1.1) }

// With polls in quick succession, a round trip for each key and poll would show.
func TestPollsJumpOverBusyKeysOnMySQL(t *testing.T) {
	const keys, depth = 40, 300
	d := testdb.New(t, testdb.MySQL)
	db, in := open(t, d), newInbox()
	add(t, db, numbered("k", keys, depth)...)
	proxied, proxy := d.Proxied(t)
	start(t, proxied.Open(t), func(ctx context.Context, m outbox.Message) error {
		if m.Key == "k0" && m.Topic == "30" {
			add(t, db, outbox.Message{Key: "k2 sorts between them"})
		}
		return in.deliver(ctx, m)
	}, outbox.PollInterval(time.Nanosecond), outbox.Concurrency(1))
	delivered := 0
	for m := receive(t, in); m.Topic != ""; m = receive(t, in) {
		delivered++
		require.NotEqual(t, "40", m.Topic, "the busy keys hide the new one")
	}
	require.Less(t, float64(proxy.RoundTrips())/float64(delivered+len(in)), 0.5)
}

// rowsRead drains n messages, each with its own key, and returns the rows and index entries that
// PostgreSQL read for each.
func rowsRead(tb testing.TB, n int) float64 {
	d := testdb.New(tb, testdb.Postgres)
	db, relay := open(tb, d), d.Open(tb)
	add(tb, db, numbered("k", n, 1)...)
	drain(tb, relay, n, func() {})
	pool, err := relay.DB()
	require.NoError(tb, err)
	require.NoError(tb, pool.Close()) // a session reports its counts when it ends
	var updated, read int
	require.Eventually(tb, func() bool {
		err = db.Raw("SELECT n_tup_upd, seq_tup_read + (SELECT CAST(SUM(idx_tup_read) AS bigint) FROM pg_stat_user_indexes i WHERE i.relid = t.relid) "+
			"FROM pg_stat_user_tables t WHERE relname = 'applock_outbox'").Row().Scan(&updated, &read)
		return err != nil || updated >= 2*n
	}, patience, 10*time.Millisecond)
	require.NoError(tb, err)
	return float64(read) / float64(n)
}

func TestRowsReadOnPostgres(t *testing.T) {
	small, large := rowsRead(t, 1000), rowsRead(t, 10_000)
	t.Logf("%.1f rows per message, and %.1f at ten times the backlog", small, large)
	require.Less(t, large, min(1.5*small, 12))
}

func BenchmarkRowsRead(b *testing.B) {
	for _, n := range []int{1000, 10_000, 100_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			for b.Loop() {
				b.ReportMetric(rowsRead(b, n), "rows/msg")
			}
		})
	}
}

func requireRoundTrips(t *testing.T, msgs []outbox.Message, most float64) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		add(t, db, msgs...)
		proxied, proxy := d.Proxied(t)
		remote := proxied.Open(t)
		before := proxy.RoundTrips()
		drain(t, remote, len(msgs), func() {}, outbox.PollInterval(time.Hour))
		each := float64(proxy.RoundTrips()-before) / float64(len(msgs))
		t.Logf("%.3f round trips per message", each)
		require.LessOrEqual(t, each, most)
		awaitBacklog(t, db, 0, 0)
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

func eachEngine(b *testing.B, bench func(b *testing.B, e testdb.Engine)) {
	for _, e := range []testdb.Engine{testdb.SQLite, testdb.Postgres, testdb.MySQL, testdb.SQLServer} {
		b.Run(string(e), func(b *testing.B) { bench(b, e) })
	}
}

// BenchmarkDrain delivers a backlog of so many keys and messages for each, or its first 100,000
// messages, and weighs the live heap half-way.
func BenchmarkDrain(b *testing.B) {
	eachEngine(b, func(b *testing.B, e testdb.Engine) {
		for _, size := range [][2]int{{1, 10_000}, {1000, 10}, {1000, 100}, {250, 2000}} {
			keys, depth := size[0], size[1]
			if depth == 2000 && e != testdb.MySQL { // the others step past a backlog with one seek
				continue
			}
			b.Run(fmt.Sprint(keys, "x", depth), func(b *testing.B) {
				d, n := testdb.New(b, e), min(keys*depth, 100_000)
				db := open(b, d)
				remote, trips := db, func() int64 { return 0 }
				if e != testdb.SQLite {
					proxied, proxy := d.Proxied(b)
					remote, trips = proxied.Open(b), proxy.RoundTrips
				}
				var heap runtime.MemStats
				before := trips()
				for b.Loop() {
					b.StopTimer()
					add(b, db, numbered("k", keys, depth)...)
					runtime.GC()
					b.StartTimer()
					drain(b, remote, n, func() {
						runtime.GC()
						runtime.ReadMemStats(&heap)
					})
				}
				b.ReportMetric(float64(n*b.N)/b.Elapsed().Seconds(), "msgs/s")
				b.ReportMetric(float64(trips()-before)/float64(n*b.N), "trips/msg")
				b.ReportMetric(float64(heap.HeapAlloc)/(1<<20), "heap-MiB")
			})
		}
	})
}

// medianMs is the median of 101 samples.
func medianMs(sample func() time.Duration) float64 {
	samples := make([]time.Duration, 101)
	for i := range samples {
		samples[i] = sample()
	}
	slices.Sort(samples)
	return samples[len(samples)/2].Seconds() * 1000
}

// BenchmarkWake times the way from just before COMMIT to the handler of an idle relay.
func BenchmarkWake(b *testing.B) {
	eachEngine(b, func(b *testing.B, e testdb.Engine) {
		db, in := open(b, testdb.New(b, e)), newInbox()
		run(b, outbox.NewRelay(db, in.deliver))
		for b.Loop() {
			b.ReportMetric(medianMs(func() time.Duration {
				time.Sleep(20 * time.Millisecond) // for the relay to be idle
				var committing time.Time
				require.NoError(b, applock.WithAppLock(db, "k", func(tx *gorm.DB) error {
					defer func() { committing = time.Now() }()
					return outbox.Add(tx, outbox.Message{Key: "k"})
				}))
				receive(b, in)
				return time.Since(committing)
			}), "median-ms")
		}
	})
}

// BenchmarkPoll times a poll that finds nothing due, as one table gains rows of each kind.
func BenchmarkPoll(b *testing.B) {
	eachEngine(b, func(b *testing.B, e testdb.Engine) {
		db := open(b, testdb.New(b, e))
		require.NoError(b, db.Exec("CREATE TABLE digits (n int)").Error)
		require.NoError(b, db.Exec("INSERT INTO digits VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)").Error)
		add(b, db, numbered("k", 10, 1)...)
		require.NoError(b, db.Exec("UPDATE applock_outbox SET due_at = 9000000000000").Error) // they back off
		now, nextMonth := time.Now().UnixMilli(), time.Now().AddDate(0, 1, 0).UnixMilli()
		filled := 0
		for _, rows := range []struct {
			kind   string
			n      int
			values string
		}{
			{"none", 0, ""},
			// Half have a key of their own, and half have none.
			{"delayed", 1_000_000, fmt.Sprintf("CASE WHEN d.n < 5 THEN {id} ELSE payload END, %d, %[1]d, %[1]d, 0", nextMonth)},
			{"delivered", 100_000, fmt.Sprintf("msg_key, %d, NULL, 0, %[1]d", now)},
			{"blocked", 100_000, fmt.Sprintf("msg_key, %d, %[1]d, 0, 0", now)},
		} {
			b.Run(rows.kind, func(b *testing.B) {
				for end := filled + rows.n; filled < end; filled += 10_000 {
					fill(b, db, filled, rows.values)
				}
				poll, err := outbox.Poller(db)
				require.NoError(b, err)
				for b.Loop() {
					b.ReportMetric(medianMs(func() time.Duration {
						began := time.Now()
						require.NoError(b, poll(b.Context()))
						return time.Since(began)
					}), "median-ms")
				}
			})
		}
	})
}

// fill makes 10,000 rows from the first, numbered from first.
func fill(b *testing.B, db *gorm.DB, first int, values string) {
	id := fmt.Sprintf(map[string]string{
		"sqlite":    "CAST(%s AS BLOB)",
		"postgres":  "CAST(CAST(%s AS text) AS bytea)",
		"mysql":     "%s",
		"sqlserver": "CAST(CAST(%s AS varchar(8)) AS varbinary(8))",
	}[db.Name()], fmt.Sprint(10_000_000+first, " + a.n * 1000 + b.n * 100 + c.n * 10 + d.n"))
	require.NoError(b, db.Exec(strings.ReplaceAll("INSERT INTO applock_outbox (id, topic, payload, msg_key, created_at, due_at, not_before, delivered_at) "+
		"SELECT {id}, topic, payload, "+values+" FROM applock_outbox, digits a, digits b, digits c, digits d WHERE seq = 1", "{id}", id)).Error)
}
