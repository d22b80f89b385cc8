//go:build unix

package main

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
)

// job is applock run with a script that has printed its first line.
type job struct {
	*exec.Cmd
	input  io.Closer
	output *bufio.Reader
}

func (o operator) start(script string, flags ...string) job {
	cmd := o.command(append(append([]string{"run"}, flags...), "job", "--", "sh", "-c", script)...)
	input, err := cmd.StdinPipe()
	require.NoError(o, err)
	output, err := cmd.StdoutPipe()
	require.NoError(o, err)
	require.NoError(o, cmd.Start())
	j := job{cmd, input, bufio.NewReader(output)}
	_, err = j.output.ReadString('\n')
	require.NoError(o, err)
	return j
}

// end waits until every process that has the job's output is gone.
func (j job) end() (code int, output string) {
	rest, _ := io.ReadAll(j.output)
	_ = j.Wait()
	return j.ProcessState.ExitCode(), string(rest)
}

func TestRunPassesOnStdioAndTheExitCode(t *testing.T) {
	onEachServer(t, func(o operator) {
		assert.Equal(o, result{7, "in -x\n", "err\n"}, o.typing("in", "run", "job", "--", "sh", "-c", `echo "$(cat)" "$0"; echo err >&2; exit 7`, "-x"))
		assert.Equal(o, result{code: 128 + 9}, o.applock("run", "job", "--", "sh", "-c", "kill -9 $$"))
		assert.Equal(o, exitNotFound, o.applock("run", "job", "--", "no-such-command").code)
		assert.Equal(o, exitCannotRun, o.applock("run", "job", "--", os.DevNull).code)
		assert.Equal(o, exitRunFailure, o.applock("run", "job", "-slots", "0", "--", "true").code)
		assert.NoError(o, o.try("job"))
	})
}

func TestRunAdmitsAsManyAsThereAreSlots(t *testing.T) {
	onEachServer(t, func(o operator) {
		first := o.start("echo; cat")
		assert.ErrorIs(o, o.try("job"), applock.ErrTimeout)
		assert.Equal(o, result{exitBusy, "", "applock: \"job\" is busy\n"}, o.applock("run", "-timeout", "0.1", "job", "--", "echo", "ran"))
		second := o.start("echo; cat", "-slots", "2")
		assert.Equal(o, exitBusy, o.applock("run", "-timeout", "0", "-slots", "2", "job", "--", "true").code)
		for _, j := range []job{first, second} {
			require.NoError(o, j.input.Close())
			code, _ := j.end()
			assert.Zero(o, code)
		}
	})
}

func TestRunPassesOnSignalsAndKeepsTheLock(t *testing.T) {
	onEachServer(t, func(o operator) {
		j := o.start("trap 'echo stopping; cat; exit 3' TERM; echo; while :; do sleep 0.05; done")
		require.NoError(o, j.Process.Signal(syscall.SIGTERM))
		line, _ := j.output.ReadString('\n')
		assert.Equal(o, "stopping\n", line)
		assert.ErrorIs(o, o.try("job"), applock.ErrTimeout)
		require.NoError(o, j.input.Close())
		code, _ := j.end()
		assert.Equal(o, 3, code)
	})
}

// stubborn has a child that ignores SIGTERM, and speaks up if it is left running.
const stubborn = `(trap '' TERM; echo; sleep 50; echo survived) & wait`

func TestRunStopsTheCommandAndItsChildrenWhenTheLockIsLost(t *testing.T) {
	onEachServer(t, func(o operator) {
		o.needsListing()
		j := o.start(stubborn, "-grace", "100ms")
		o.letAge()
		r := o.applock("kill", "-yes", "job")
		require.Zero(o, r.code, r.stderr)
		code, output := j.end()
		assert.Equal(o, exitLost, code)
		assert.Empty(o, output)
	})
}

func TestCommandDoesNotOutliveAKilledRun(t *testing.T) {
	onEachServer(t, func(o operator) {
		j := o.start(stubborn)
		require.ErrorIs(o, o.try("job"), applock.ErrTimeout)
		require.NoError(o, j.Process.Kill())
		_, output := j.end()
		assert.Empty(o, output)
	})
}
