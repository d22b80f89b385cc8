package testdb

import (
	"context"
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
)

func eachProxied(t *testing.T, test func(t *testing.T, direct *Database, conn *sql.Conn, p *Proxy)) {
	t.Helper()
	Each(t, func(t *testing.T, d *Database) {
		proxied, p := d.Proxied(t)
		test(t, d, session(t, proxied), p)
	}, servers...)
}

func beginInsert(t *testing.T, conn *sql.Conn) *sql.Tx {
	t.Helper()
	mustExec(t, conn, "CREATE TABLE items (n int)")
	tx, err := conn.BeginTx(t.Context(), &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	require.NoError(t, err)
	mustExec(t, tx, "INSERT INTO items VALUES (1)")
	return tx
}

func TestRoundTripsAreCountedAndDelayed(t *testing.T) {
	eachProxied(t, func(t *testing.T, _ *Database, conn *sql.Conn, p *Proxy) {
		const latency = 10 * time.Millisecond
		p.SetLatency(latency)
		before, start := p.RoundTrips(), time.Now()
		mustExec(t, conn, "SELECT 1")
		mustExec(t, conn, "SELECT 2")
		require.EqualValues(t, 2, p.RoundTrips()-before)
		require.GreaterOrEqual(t, time.Since(start), 2*latency)
	})
}

func TestClosingAMySQLStatementIsNoRoundTrip(t *testing.T) {
	const closeStatement, ping = "\x05\x00\x00\x00\x19\x01\x00\x00\x00", "\x01\x00\x00\x00\x0e"
	l := &link{proxy: &Proxy{engine: MySQL}}
	l.passRequest([]byte(closeStatement))
	require.Zero(t, l.proxy.RoundTrips())
	l.passRequest([]byte(closeStatement + ping))
	require.EqualValues(t, 1, l.proxy.RoundTrips())
}

func TestCut(t *testing.T) {
	eachProxied(t, func(t *testing.T, _ *Database, conn *sql.Conn, p *Proxy) {
		p.Cut()
		require.Error(t, conn.PingContext(t.Context()))
	})
}

func TestCutIdleNeedsNoTraffic(t *testing.T) {
	eachProxied(t, func(t *testing.T, direct *Database, _ *sql.Conn, p *Proxy) {
		require.NotEmpty(t, direct.Sessions(t))
		p.CutIdle(10 * time.Millisecond)
		await(t, "the session's end", func() bool { return len(direct.Sessions(t)) == 0 })
	})
}

func TestStallHidesAClose(t *testing.T) {
	Each(t, func(t *testing.T, d *Database) {
		proxied, p := d.Proxied(t)
		conn := session(t, proxied)
		resume := p.Stall()
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		require.Error(t, conn.PingContext(ctx))
		require.Len(t, d.Sessions(t), 1)
		resume()
		await(t, "the session's end", func() bool { return len(d.Sessions(t)) == 0 })
	}, Postgres, MySQL)
}

func TestFreezeSparesNewConnections(t *testing.T) {
	Each(t, func(t *testing.T, d *Database) {
		proxied, p := d.Proxied(t)
		old := session(t, proxied)
		p.Freeze()
		mustExec(t, session(t, proxied), "SELECT 1")
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		require.Error(t, old.PingContext(ctx))
		require.Len(t, d.Sessions(t), 2)
	}, Postgres, MySQL)
}

func TestCutAtCommit(t *testing.T) {
	for afterServerGotIt, rows := range map[bool]int64{false: 0, true: 1} {
		t.Run(fmt.Sprintf("afterServerGotIt=%t", afterServerGotIt), func(t *testing.T) {
			eachProxied(t, func(t *testing.T, direct *Database, conn *sql.Conn, p *Proxy) {
				done := p.CutAtCommit(afterServerGotIt)
				require.Error(t, beginInsert(t, conn).Commit())
				<-done
				require.Equal(t, rows, countRows(t, direct))
			})
		})
	}
}

func TestCutAtCommitOverTDS(t *testing.T) {
	peer := tdspeer.Start(t, func(tdspeer.Request) tdspeer.Reply { return tdspeer.Reply{} })
	proxied, p := (&Database{Engine: SQLServer, DSN: peer.DSN()}).Proxied(t)
	done := p.CutAtCommit(true)
	require.Error(t, beginInsert(t, session(t, proxied)).Commit())
	<-done
	requests := peer.Requests()
	require.Equal(t, tdspeer.Commit, requests[len(requests)-1].Kind)
}

func TestStallAtCommit(t *testing.T) {
	eachProxied(t, func(t *testing.T, direct *Database, conn *sql.Conn, p *Proxy) {
		stalled, resume := p.StallAtCommit()
		tx, committed := beginInsert(t, conn), make(chan error, 1)
		go func() { committed <- tx.Commit() }()
		<-stalled
		require.EqualValues(t, 1, countRows(t, direct))
		require.Empty(t, committed)
		resume()
		require.NoError(t, <-committed)
	})
}

func BenchmarkLatency(b *testing.B) {
	proxied, p := New(b, Postgres).Proxied(b)
	db := proxied.Open(b)
	for _, latency := range []time.Duration{0, time.Millisecond} {
		b.Run(latency.String(), func(b *testing.B) {
			p.SetLatency(latency)
			for b.Loop() {
				require.NoError(b, db.Exec("SELECT 1").Error)
			}
		})
	}
}
