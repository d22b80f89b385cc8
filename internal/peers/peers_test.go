// Package peers compares applock with a row lock, redsync and etcd's mutex, for docs/benchmarks.md:
// go test ./internal/peers -bench .
//
// It is a module of its own, so that the library does not require their clients.
package peers

import (
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
)

const roundTrip = time.Millisecond

var (
	runs      = flag.Int("runs", 3, "runs of each workload")
	window    = flag.Duration("window", 2*time.Second, "the length of a run")
	chartFile = flag.String("chart", "", "write the chart to this SVG `file`")
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

func BenchmarkPeers(b *testing.B) {
	d := testdb.New(b, testdb.Postgres)
	linked, proxy := d.Proxied(b)
	proxy.SetLatency(roundTrip)
	r := rig{direct: d.Open(b), linked: linked}
	require.NoError(b, r.direct.Migrator().CreateTable(&counter{}))
	var version string
	require.NoError(b, r.direct.Raw("SHOW server_version").Scan(&version).Error)
	fmt.Println("PostgreSQL", version)

	r.contenders = []contender{
		{name: "applock", open: plugin, ours: true},
		{name: "applock with Connector", open: pluginWithConnector, ours: true, variant: true},
		{name: "Row lock", open: rowLock},
	}
	if address, ok := startRedis(b); ok {
		r.contenders = append(r.contenders,
			contender{name: "redsync", open: redsyncMutex(), server: address},
			contender{name: "redsync, quick retries", open: redsyncMutex(quickRetries), server: address, variant: true})
	}
	if address, ok := startEtcd(b); ok {
		r.contenders = append(r.contenders, contender{name: "etcd", open: etcdMutex, server: address})
	}

	// Each takes longer than -benchtime, and so runs once.
	b.Run("speed", r.speed)
	b.Run("frozen", r.frozen)
}

type rig struct {
	direct     *gorm.DB // not behind the link
	linked     *testdb.Database
	contenders []contender
}

type counter struct {
	ID    int `gorm:"primaryKey;autoIncrement:false"`
	Total int
}

// reset leaves the counters from 1 to n, all at zero.
func (r rig) reset(b *testing.B, n int) {
	require.NoError(b, r.direct.Exec("TRUNCATE counters").Error)
	require.NoError(b, r.direct.Exec("INSERT INTO counters SELECT generate_series(1, ?::int), 0", n).Error)
}

// lost is the number of commits since reset that the counters do not show.
func (r rig) lost(b *testing.B, commits int) int {
	var sum int
	require.NoError(b, r.direct.Raw("SELECT sum(total) FROM counters").Scan(&sum).Error)
	return commits - sum
}

// increment reads a counter and writes it back, so it loses updates unless it has a lock.
func increment(id int) func(*gorm.DB) error {
	return func(tx *gorm.DB) error {
		var c counter
		if err := tx.Take(&c, id).Error; err != nil {
			return err
		}
		return tx.Model(&c).Update("total", c.Total+1).Error
	}
}
