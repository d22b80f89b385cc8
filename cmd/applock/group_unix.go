//go:build unix

package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
	"unsafe"
)

var forwarded = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2}

// group is a command and its children, as a process group of their own.
type group struct {
	id       int
	watchdog *exec.Cmd
	// foreground says that the group was given the terminal on standard input.
	foreground bool
}

// watchdogArgument starts this program as the process that kills the group if this one is killed,
// which frees the lock.
const watchdogArgument = "--watchdog"

func serveAsWatchdog() {
	if len(os.Args) != 2 || os.Args[1] != watchdogArgument {
		return
	}
	var id int
	if _, err := fmt.Scan(&id); err == nil && id > 1 {
		_, _ = io.Copy(io.Discard, os.Stdin) // until the parent is gone
		_ = syscall.Kill(-id, syscall.SIGKILL)
	}
	os.Exit(0)
}

func startGroup(cmd *exec.Cmd) (*group, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	g := &group{watchdog: exec.Command(self, watchdogArgument)}
	g.watchdog.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	toWatchdog, err := g.watchdog.StdinPipe()
	if err == nil {
		err = g.watchdog.Start()
	}
	if err != nil {
		return nil, err
	}
	// Ctrl-Z would stop the heartbeat, or leave the terminal with a stopped group. The command inherits this.
	signal.Ignore(syscall.SIGTSTP)
	g.foreground = inForeground() // only the foreground group can read a terminal
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Foreground: g.foreground}
	if err := cmd.Start(); err != nil {
		g.close()
		return nil, err
	}
	g.id = cmd.Process.Pid
	_, _ = fmt.Fprintln(toWatchdog, g.id)
	return g, nil
}

func (g *group) signal(s os.Signal) { _ = syscall.Kill(-g.id, s.(syscall.Signal)) }

// stop asks the group to end, and kills what is left of it after grace.
func (g *group) stop(grace time.Duration) {
	g.signal(syscall.SIGTERM)
	for end := time.Now().Add(grace); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		if syscall.Kill(-g.id, 0) != nil {
			return
		}
	}
	g.signal(syscall.SIGKILL)
}

// close ends the watchdog and takes the terminal back.
func (g *group) close() {
	_ = g.watchdog.Process.Kill()
	_ = g.watchdog.Wait()
	if g.foreground {
		signal.Ignore(syscall.SIGTTOU)
		own := int32(syscall.Getpgrp())
		terminalGroup(syscall.TIOCSPGRP, &own)
	}
}

func inForeground() bool {
	var id int32
	return terminalGroup(syscall.TIOCGPGRP, &id) && int(id) == syscall.Getpgrp()
}

// terminalGroup gets or sets the foreground group of standard input, and reports whether that is a terminal.
func terminalGroup(request uintptr, id *int32) bool {
	_, _, errno := syscall.Syscall(syscall.SYS_IOCTL, uintptr(syscall.Stdin), request, uintptr(unsafe.Pointer(id)))
	return errno == 0
}

func exitCode(state *os.ProcessState) int {
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return 128 + int(status.Signal())
	}
	return state.ExitCode()
}
