package main

import (
	"bufio"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLsShowsWhoBlocksWhom(t *testing.T) {
	onEachServer(t, func(o operator) {
		o.needsListing()
		assert.Equal(o, "[]\n", o.applock("ls", "-json").stdout)
		tx, holder := o.hold("invoice:1")
		done := o.wait("invoice:1")
		for _, rows := range [][]row{o.list(), o.list("invoice:1", "invoice:2")} {
			require.Len(o, rows, 2)
			assert.Equal(o, holder, rows[0].Session)
			assert.True(o, rows[0].Granted)
			assert.Empty(o, rows[0].BlockedBy)
			assert.Equal(o, []int64{holder}, rows[1].BlockedBy)
		}
		assert.Regexp(o, fmt.Sprintf(`^NAME .*\ninvoice:1 +holds +Exclusive +\S+ +%d +- .*\ninvoice:1 +waits +Exclusive +\S+ +\d+ +%[1]d .*\n$`, holder),
			o.applock("ls", "invoice:1").stdout)
		assert.Empty(o, o.list("invoice:1", "-principal", "dbo"))
		require.NoError(o, tx.Commit().Error)
		require.NoError(o, <-done)
	})
}

func TestControlCharactersDoNotReachTheTerminal(t *testing.T) {
	onEachServer(t, func(o operator) {
		o.needsListing()
		const name = "a\x1b[2J\u009b\u202e\t\r\x7fé"
		o.hold(name)
		for _, args := range [][]string{{"ls"}, {"ls", name}, {"ls", "-json", name}, {"kill", name}, {"key", name}, {"run", "-timeout=0", name, "--", binary}} {
			r := o.applock(args...)
			assert.NotEmpty(o, r.stdout+r.stderr)
			assert.False(o, strings.ContainsAny(r.stdout+r.stderr, "\x1b\u009b\u202e\t\r\x7f"), "%q", r)
		}
		assert.Equal(o, name, o.list(name)[0].Name)
	})
}

func TestWatchShowsChanges(t *testing.T) {
	onEachServer(t, func(o operator) {
		o.needsListing()
		cmd := o.command("ls", "-watch", "-json", "a")
		stdout, err := cmd.StdoutPipe()
		require.NoError(o, err)
		require.NoError(o, cmd.Start())
		defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
		lines := bufio.NewScanner(stdout)
		require.True(o, lines.Scan())
		require.Equal(o, "[]", lines.Text())
		o.hold("a")
		for lines.Text() == "[]" {
			require.True(o, lines.Scan())
		}
		assert.Contains(o, lines.Text(), `"granted":true`)
	})
}
