package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// BenchmarkLockTable prints what LockTable costs.
func BenchmarkLockTable(b *testing.B) {
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL} {
		b.Run(string(e), func(b *testing.B) {
			d := testdb.New(b, e)
			plain := d.Open(b)
			require.NoError(b, plain.Migrator().CreateTable(&counter{}))
			require.NoError(b, plain.Create(&counter{}).Error)
			fmt.Printf("\n| Lock table, %s | Result |\n|---|--:|\n", e)
			overTheLink(b, d)
			manyLeases(b, d)
			idleRows(b, d)
			if e == testdb.MySQL {
				namePerRow(b, d)
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func withTable(b *testing.B, d *testdb.Database, table string) contender {
	db := d.Open(b)
	require.NoError(b, db.Use(applock.New(applock.LockTable(table), applock.Timeout(timeoutSeconds*time.Second), applock.MaxLocks(manyRows))))
	require.NoError(b, applock.MigrateLocks(db))
	return contender{b, db, plugin}
}

func overTheLink(b *testing.B, d *testdb.Database) {
	d, proxy := d.Proxied(b)
	table, none := withTable(b, d, ""), contender{b, d.Open(b), noLock}
	trips := func(c contender, n int) float64 {
		return medians(func() []float64 {
			before := proxy.RoundTrips()
			c.run(names("n", n), applock.Exclusive, bump(0))
			return []float64{float64(proxy.RoundTrips() - before)}
		})[0]
	}
	for _, n := range []int{1, 1000} {
		row(fmt.Sprintf("Extra round trips, names: %d", n), "%.0f", trips(table, n)-trips(none, n))
	}
	proxy.SetLatency(time.Millisecond)
	times := medianTimes(names("n", 1), 300, table, none)
	row("One name over a 1 ms link, against no lock", "%.2f ×", times[0]/times[1])
}

func manyLeases(b *testing.B, d *testdb.Database) {
	const heartbeat, beats = time.Second, 4
	d, proxy := d.Proxied(b)
	db := withTable(b, d, "").db
	for _, name := range names("lease", 1000) {
		h, err := applock.LockSession(db, name, applock.Heartbeat(heartbeat))
		require.NoError(b, err)
		defer func() { require.NoError(b, h.Release()) }()
	}
	pool, err := db.DB()
	require.NoError(b, err)
	before, held := proxy.RoundTrips(), 1000
	for range time.Tick(heartbeat / 10) {
		held = min(held, pool.Stats().InUse)
		if proxy.RoundTrips() > before {
			break
		}
	}
	time.Sleep(heartbeat / 2)
	before = proxy.RoundTrips()
	time.Sleep(beats * heartbeat)
	row("1,000 leases, connections held", "%d", min(held, pool.Stats().InUse))
	row("1,000 leases, round trips for each heartbeat, with the driver's ping", "%.1f", float64(proxy.RoundTrips()-before)/beats)
}

func idleRows(b *testing.B, d *testdb.Database) {
	small, large := withTable(b, d, "small"), withTable(b, d, "large")
	numbers := map[testdb.Engine]string{
		testdb.Postgres: "SELECT n::text AS n FROM generate_series(1, 1000000) n",
		testdb.MySQL:    "WITH RECURSIVE k (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM k WHERE n < 999) SELECT 1000 * a.n + b.n AS n FROM k a, k b",
	}[d.Engine]
	require.NoError(b, large.db.Exec("INSERT INTO large (id) SELECT md5(n) FROM ("+numbers+") numbers ORDER BY 1").Error)
	var times [2][]float64
	for _, name := range names("new", 1000) {
		for i, took := range medianTimes([]string{name}, 1, large, small) {
			times[i] = append(times[i], took)
		}
	}
	row("A new name among 1,000,000 idle rows, against none", "%.2f ×", median(times[0])/median(times[1]))
}

func namePerRow(b *testing.B, d *testdb.Database) {
	r := modelRig{b, d.Engine, withTable(b, d, "").db, d.Open(b)}
	server := d.Open(b)
	require.NoError(b, server.Use(applock.New(applock.Timeout(timeoutSeconds*time.Second), applock.MaxLocks(manyRows))))
	load := tableOf(r, func(i int) line { return line{1 + i, i, 0} }, updateAll)
	took := func(db *gorm.DB, rows int) float64 {
		write := load(rows)
		return medians(func() []float64 {
			ms, _ := cost(func() { require.NoError(b, write(db)) })
			return []float64{ms}
		})[0]
	}
	few, many := took(r.plugin, fewRows), took(r.plugin, manyRows)
	row("An update of 10,000 rows with a name each", "%.0f ms", many)
	row("The same, against 1,000 rows", "%.1f ×", many/few)
	row("The same, against the server's locks", "%.2f ×", many/took(server, manyRows))
}
