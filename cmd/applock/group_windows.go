package main

import (
	"os"
	"os/exec"
	"strconv"
	"time"
)

var forwarded = []os.Signal{os.Interrupt}

// group is a command and its children.
type group struct{ command *os.Process }

func serveAsWatchdog() {}

func startGroup(cmd *exec.Cmd) (group, error) {
	err := cmd.Start()
	return group{cmd.Process}, err
}

// signal does nothing, as the console sends Ctrl-C to all its processes.
func (group) signal(os.Signal) {}

// stop kills at once, as Windows cannot ask a console program to end.
func (g group) stop(time.Duration) {
	_ = exec.Command("taskkill", "/T", "/F", "/PID", strconv.Itoa(g.command.Pid)).Run()
	_ = g.command.Kill()
}

func (group) close() {}

func exitCode(state *os.ProcessState) int { return state.ExitCode() }
