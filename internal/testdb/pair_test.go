package testdb

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const insert = "INSERT INTO items VALUES (1)"

func eachPair(t *testing.T, commit Commit, test func(*testing.T, *Pair)) {
	t.Parallel()
	for _, e := range []Engine{Postgres, MySQL} {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			p := NewPair(t, e, commit)
			mustExec(t, session(t, p.Primary), "CREATE TABLE items (n int)")
			p.CatchUp(t)
			test(t, p)
		})
	}
}

func TestPairLagsSwitchesOverAndLosesWhatWasNotSent(t *testing.T) {
	eachPair(t, Asynchronous, func(t *testing.T, p *Pair) {
		require.ErrorContains(t, p.Standby.Open(t).Exec(insert).Error, "read-only")
		moving, proxy := p.Primary.Proxied(t)
		old := session(t, moving)
		resume := p.PauseReplay(t)
		mustExec(t, old, insert)
		require.Zero(t, countRows(t, p.Standby))
		resume()

		p.Switchover(t)
		proxy.PointAt(t, p.Primary)
		_, err := old.ExecContext(t.Context(), insert)
		require.ErrorContains(t, err, "read-only")
		mustExec(t, session(t, moving), insert)
		require.EqualValues(t, 2, countRows(t, p.Primary))
		require.EqualValues(t, 1, countRows(t, p.Standby))
		if p.Primary.Engine == Postgres {
			require.EqualValues(t, 2, countRows(t, p.Standby.WithFallback(t, p.Primary)))
		}

		p.Rebuild(t)
		p.StallReplication()
		mustExec(t, session(t, p.Primary), insert)
		p.Primary.Crash(t)
		p.Promote(t)
		require.EqualValues(t, 2, countRows(t, p.Primary))
		mustExec(t, session(t, p.Primary), insert)
	})
}

func TestSynchronousPairKeepsCommitsOverFailovers(t *testing.T) {
	eachPair(t, Synchronous, func(t *testing.T, p *Pair) {
		for round := range 2 {
			p.PauseReplay(t)
			mustExec(t, session(t, p.Primary), insert)
			p.Primary.Crash(t)
			p.Promote(t)
			require.EqualValues(t, round+1, countRows(t, p.Primary))
			p.Rebuild(t)
		}
		conn := session(t, p.Primary)
		p.StallReplication()
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		_, err := conn.ExecContext(ctx, insert)
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

func TestPgpoolSpreadsReadsAndSendsWritesToThePrimary(t *testing.T) {
	t.Parallel()
	p := NewPair(t, Postgres, Asynchronous)
	db := p.Pgpool(t).Open(t)
	require.NoError(t, db.Exec("CREATE TABLE items (n int)").Error)
	pool, err := db.DB()
	require.NoError(t, err)
	pool.SetMaxIdleConns(0) // it chooses for each session
	ports := map[string]bool{}
	await(t, "a read on each server", func() bool {
		var port string
		require.NoError(t, db.Raw("SELECT current_setting('port')").Scan(&port).Error)
		ports[port] = true
		return len(ports) == 2
	})
}
