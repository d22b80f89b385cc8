package main

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
)

func TestKillAsksAndThenEndsTheHolder(t *testing.T) {
	onEachServer(t, func(o operator) {
		o.needsListing()
		_, holder := o.hold("a", "b")
		done := o.wait("a")
		for _, answer := range []string{"", "\n", "no\n"} {
			r := o.typing(answer, "kill", "a")
			assert.Equal(o, exitFailure, r.code)
			assert.Contains(o, r.stdout, fmt.Sprint(holder))
			assert.Contains(o, r.stderr, "nothing was ended")
			require.ErrorIs(o, o.try("b"), applock.ErrTimeout)
		}
		o.letAge()
		r := o.typing("Y\r\n", "kill", "a")
		require.Zero(o, r.code, r.stderr)
		assert.Contains(o, r.stdout, "share its connection")
		if !o.MariaDB { // it cannot list the uncontended lock
			assert.Contains(o, r.stdout, "other locks, listed above: 1")
		}
		require.NoError(o, <-done)
		assert.Contains(o, o.applock("kill", "-yes", "a").stderr, `nobody holds "a"`)
	})
}

func TestKillTakesASessionOrAKeyFromLs(t *testing.T) {
	onEachServer(t, func(o operator) {
		o.needsListing()
		o.hold("a")
		done := o.wait("a")
		o.letAge()
		rows := o.list()
		require.Zero(o, o.applock("kill", "-yes", "-session", fmt.Sprint(rows[1].Session)).code)
		require.Error(o, <-done)
		require.ErrorIs(o, o.try("a"), applock.ErrTimeout)

		require.Eventually(o, func() bool { return o.Waiters(o) == 0 }, patience, patience/10000)
		done = o.wait("a")
		require.Zero(o, o.applock("kill", "-yes", "--", rows[0].Key).code)
		require.NoError(o, <-done)
	})
}
