package testdb

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestGaleraLagsSplitsAndRecovers(t *testing.T) {
	t.Parallel()
	g := NewGalera(t)
	add := func(node int) error { return g.Nodes[node].Open(t).Exec("INSERT INTO items VALUES ()").Error }
	bothHave := func(rows int) {
		t.Helper()
		g.CatchUp(t)
		for _, node := range g.Nodes {
			require.EqualValues(t, rows, countRows(t, node))
		}
	}
	mustExec(t, session(t, g.Nodes[1]), "CREATE TABLE items (id serial PRIMARY KEY)")
	require.NoError(t, add(1))
	bothHave(1)

	resume := g.PauseApply(t, 1)
	require.NoError(t, add(0))
	mustExec(t, session(t, g.Nodes[1]), "DO SLEEP(0.1)") // time enough to apply it
	require.EqualValues(t, 1, countRows(t, g.Nodes[1]))
	resume()
	bothHave(2)

	stranded := session(t, g.Nodes[1])
	rejoin := g.Isolate(t, 1)
	_, err := stranded.ExecContext(t.Context(), "INSERT INTO items VALUES ()")
	require.ErrorContains(t, err, "WSREP has not yet prepared node")
	require.NoError(t, add(0))
	rejoin()
	bothHave(3)

	rejoin = g.Kill(t, 0)
	require.NoError(t, add(1))
	rejoin()
	require.NoError(t, add(0))
	bothHave(5)
}
