//go:build unix

package main

import (
	"bufio"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// running is applock run with a script that has printed its first line.
type running struct {
	*exec.Cmd
	input  io.Closer
	output *bufio.Reader
}

func (o operator) start(script string, flags ...string) running {
	cmd := o.command(append(append([]string{"run"}, flags...), "job", "--", "sh", "-c", script)...)
	input, err := cmd.StdinPipe()
	require.NoError(o, err)
	output, err := cmd.StdoutPipe()
	require.NoError(o, err)
	require.NoError(o, cmd.Start())
	j := running{cmd, input, bufio.NewReader(output)}
	_, err = j.output.ReadString('\n')
	require.NoError(o, err)
	return j
}

// end waits until every process that has the job's output is gone.
func (j running) end() (code int, output string) {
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
		for _, j := range []running{first, second} {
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

// onPostgres is for what does not depend on the server.
func onPostgres(t *testing.T) operator {
	t.Parallel()
	return operator{t, testdb.New(t, testdb.Postgres)}
}

func TestRunKeepsTheLockUntilTheChildrenHaveEnded(t *testing.T) {
	// Each worker says when its parent has gone, and then works until its input ends.
	const worker = `echo; while kill -0 $0 2>/dev/null; do sleep 0.02; done; echo orphaned; cat <&3`
	for name, c := range map[string]struct {
		script string
		code   int
	}{
		"after SIGTERM":         {`sh -c 'trap "" TERM; ` + worker + `' $$ & wait`, 128 + 15},
		"after the command":     {`sh -c '` + worker + `' $$ & exit 4`, 4},
		"outside its group":     {`setsid sh -c '` + worker + `' $$ & wait`, 128 + 15},
		"with descriptors shut": {`bash -c 'for fd in {10..30}; do exec {fd}>&-; done; ` + worker + `' $$ & exit 4`, 4},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := exec.LookPath(strings.Fields(c.script)[0]); err != nil {
				t.Skip(err)
			}
			o := onPostgres(t)
			j := o.start("exec 3<&0; " + c.script)
			if c.code > 128 {
				require.NoError(o, j.Process.Signal(syscall.SIGTERM))
			}
			line, _ := j.output.ReadString('\n')
			require.Equal(o, "orphaned\n", line)
			assert.Equal(o, exitBusy, o.applock("run", "-timeout", "0.3", "job", "--", "true").code)
			require.NoError(o, j.input.Close())
			code, _ := j.end()
			assert.Equal(o, c.code, code)
			assert.NoError(o, o.try("job"))
		})
	}
}

func TestRunWithCloseLeavesADaemonRunning(t *testing.T) {
	o := onPostgres(t)
	input, feed, err := os.Pipe()
	require.NoError(o, err)
	log := filepath.Join(o.TempDir(), "log")
	cmd := o.command("run", "-close", "job", "--", "sh", "-c", `cat <&3 >"$0" &`, log)
	cmd.ExtraFiles = []*os.File{input}
	require.NoError(o, cmd.Run())
	assert.NoError(o, o.try("job"))
	_, err = feed.WriteString("alive")
	require.NoError(o, errors.Join(err, feed.Close(), input.Close()))
	assert.Eventually(o, func() bool {
		text, _ := os.ReadFile(log)
		return string(text) == "alive"
	}, patience, 5*time.Millisecond)
}

func TestRunFindsCommandsAsAShellDoes(t *testing.T) {
	o := onPostgres(t)
	cmd := o.command("run", "job", "--", "script", "ran")
	cmd.Dir, cmd.Env = o.TempDir(), append(cmd.Env, "PATH=.")
	// Another process writes it, as a descriptor that a parallel test's child inherits would make it busy.
	require.NoError(o, exec.Command("sh", "-c", `echo 'echo $1' >"$0"; chmod +x "$0"`, filepath.Join(cmd.Dir, "script")).Run())
	output, err := cmd.CombinedOutput()
	assert.NoError(o, err)
	assert.Equal(o, "ran\n", string(output))
}

func TestRunNamesAWrongArgument(t *testing.T) {
	o := onPostgres(t)
	for want, args := range map[string][]string{
		"-slots must":   {"-slots", "0", "job"},
		"(?i)slots":     {"-slots", "99999999", "job"},
		"-heartbeat":    {"-heartbeat", "0", "job"},
		"-principal":    {"-principal", "", "job"},
		"name is empty": {""},
		"name .* UTF-8": {"\xff"},
		"name .* limit": {strings.Repeat("n", 100_000)},
	} {
		r := o.applock(append(append([]string{"run"}, args...), "--", "echo", "ran")...)
		assert.Equal(o, exitUsage, r.code, want)
		assert.Regexp(o, want, r.stderr)
		assert.Empty(o, r.stdout, want)
	}
	assert.Equal(o, exitUsage, o.applock("ls", "\xff").code)
}
