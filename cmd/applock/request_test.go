//go:build unix

package main

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

// startWaiting returns once cmd waits at the server.
func (o operator) startWaiting(cmd *exec.Cmd) (end func() result) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	require.NoError(o, cmd.Start())
	o.awaitWaiter()
	return func() result {
		_ = cmd.Wait()
		return result{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
	}
}

func (o operator) awaitWaiter() {
	require.Eventually(o, func() bool { return o.Waiters(o) == 1 }, patience, 5*time.Millisecond)
}

func (o operator) echo(flags ...string) *exec.Cmd {
	return o.command(slices.Concat([]string{"run", "job"}, flags, []string{"--", "echo", "ran"})...)
}

func TestRunGoesOnWaitingWhenItsConnectionIsEnded(t *testing.T) {
	onEachServer(t, func(o operator) {
		tx, holder := o.hold("job")
		end := o.startWaiting(o.echo())
		for _, id := range o.Sessions(o) {
			if id != holder {
				o.Kill(o, id)
				require.Eventually(o, func() bool { return !slices.Contains(o.Sessions(o), id) }, patience, 5*time.Millisecond)
			}
		}
		o.awaitWaiter()
		tx.Rollback()
		assert.Equal(o, result{stdout: "ran\n"}, end())
	})
}

func TestRunGoesOnWaitingPastTheServersLimitOnStatements(t *testing.T) {
	t.Parallel()
	o := operator{t, testdb.NewPrivate(t, testdb.MySQL)}
	tx, _ := o.hold("job")
	require.NoError(o, tx.Exec("SET GLOBAL max_statement_time = 0.3").Error)
	began := time.Now()
	r := o.applock("run", "-timeout", "1", "job", "--", "true")
	assert.Equal(o, exitBusy, r.code, r.stderr)
	assert.GreaterOrEqual(o, time.Since(began), time.Second)

	end := o.startWaiting(o.echo())
	assert.Equal(o, exitBusy, o.applock("run", "-timeout", "0.5", "job", "--", "true").code) // outlasts the limit
	tx.Rollback()
	assert.Equal(o, result{stdout: "ran\n"}, end())
}

func TestSilentServerIsNotABusyName(t *testing.T) {
	onEachServer(t, func(direct operator) {
		tx, _ := direct.hold("job")
		proxied, proxy := direct.Proxied(direct)
		o := operator{direct.T, proxied}
		end := o.startWaiting(o.echo("-timeout", "2s"))
		proxy.Stall()
		tx.Rollback()
		r := end()
		assert.Equal(o, exitRunFailure, r.code, r.stderr)
		assert.Empty(o, r.stdout)
	})
}

func TestRunSurvivesTheRemovalOfItsBinary(t *testing.T) {
	o := onPostgres(t)
	tx, _ := o.hold("job")
	cmd := o.echo()
	cmd.Path = filepath.Join(o.TempDir(), "applock")
	require.NoError(o, exec.Command("cp", binary, cmd.Path).Run())
	end := o.startWaiting(cmd)
	require.NoError(o, os.Remove(cmd.Path))
	tx.Rollback()
	assert.Equal(o, result{stdout: "ran\n"}, end())
}
