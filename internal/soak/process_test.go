package soak_test

import (
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// process is the test's handle on one worker.
type process struct {
	t      *testing.T
	cmd    *exec.Cmd
	input  io.WriteCloser
	killed atomic.Bool
	exited chan struct{} // closed once all its output has been handled

	lastCall atomic.Int64
	calls    sync.Map // call number to chan event
}

func spawn(t *testing.T, settings workerSettings, notified func(notice)) *process {
	t.Helper()
	binary, err := os.Executable()
	require.NoError(t, err)
	encoded, err := json.Marshal(settings)
	require.NoError(t, err)
	p := &process{t: t, cmd: exec.Command(binary), exited: make(chan struct{})}
	// A race must end the worker at once: a later kill would hide its exit status.
	p.cmd.Env = append(os.Environ(), workerVariable+"="+string(encoded), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	p.cmd.Stderr = os.Stderr
	p.input, err = p.cmd.StdinPipe()
	require.NoError(t, err)
	output, err := p.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, p.cmd.Start())
	t.Cleanup(p.kill)
	go p.listen(json.NewDecoder(output), notified)
	return p
}

func (p *process) listen(output *json.Decoder, notified func(notice)) {
	defer close(p.exited)
	for e := (event{}); output.Decode(&e) == nil; e = (event{}) {
		if e.Notice != (notice{}) {
			notified(e.Notice)
		} else if events, ok := p.calls.Load(e.Call); ok {
			events.(chan event) <- e
		}
	}
	err := p.cmd.Wait()
	assert.True(p.t, p.killed.Load(), "a worker ended by itself: %v", err)
}

func (p *process) kill() {
	p.killed.Store(true)
	_ = p.cmd.Process.Kill()
	<-p.exited
}

// send ignores a dead worker, which wait reports.
func (p *process) send(c command) { _ = json.NewEncoder(p.input).Encode(c) }

// call is a command that awaits its outcome.
type call struct {
	process *process
	number  int64
	events  chan event
	record  func(event)
	paused  event
}

func (p *process) call(v verb, r request, record func(event)) *call {
	const pauseMoveAndOutcome = 3
	c := &call{process: p, number: p.lastCall.Add(1), events: make(chan event, pauseMoveAndOutcome), record: record}
	p.calls.Store(c.number, c.events)
	p.send(command{Verb: v, Call: c.number, Request: r})
	return c
}

func (c *call) signal(v verb) { c.process.send(command{Verb: v, Call: c.number}) }

// awaitPause says whether the request now holds its locks. If not, it has ended.
func (c *call) awaitPause() bool {
	c.paused = c.wait()
	return c.paused.Outcome == ""
}

// wait returns the call's next event, and records it if it is the last.
func (c *call) wait() event {
	e := event{Outcome: workerKilled}
	select {
	case e = <-c.events:
	case <-c.process.exited:
		if len(c.events) > 0 {
			e = <-c.events
		}
	case <-time.After(patience):
		c.process.t.Errorf("a worker gave no answer within %s", patience)
	}
	if e.Outcome != "" {
		c.process.calls.Delete(c.number)
		c.record(e)
	}
	return e
}
