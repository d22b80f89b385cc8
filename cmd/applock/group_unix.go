//go:build unix

package main

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// group is a command and its children, as a process group of their own.
type group struct {
	id    int
	guard *guard
	// changed says that reap has something to learn.
	changed chan os.Signal
	// released is closed when no process has the descriptor that the command inherited. As with
	// flock, that also counts children who have left the group.
	released chan struct{}

	// exited and status are of the command itself.
	exited bool
	status syscall.WaitStatus
	// gone keeps signals from a later group with the same id.
	gone bool
}

func startGroup(args []string, tty *terminal) (*group, error) {
	guard, err := newGuard()
	if err != nil {
		return nil, exitError{exitRunFailure, err}
	}
	g := &group{guard: guard, changed: make(chan os.Signal, 1), released: make(chan struct{})}
	inherited, err := inheritablePipe(g.released)
	if err != nil {
		g.close()
		return nil, exitError{exitRunFailure, err}
	}
	defer func() { _ = unix.Close(inherited) }()
	signal.Notify(g.changed, syscall.SIGCHLD)
	// Ctrl-Z would stop the heartbeat, or leave the terminal with a stopped group. The command inherits this.
	signal.Ignore(syscall.SIGTSTP)

	attributes := &syscall.SysProcAttr{Setpgid: true, Foreground: tty.interactive()}
	guard.prepare(attributes)
	if g.id, err = start(args, attributes); err != nil {
		if attributes.Foreground { // the child took the terminal before it failed
			tty.setForeground(syscall.Getpgrp())
		}
		g.close()
		return nil, cannotStart(err)
	}
	if attributes.Foreground {
		tty.borrower = g.id
	}
	if err := guard.watch(g.id); err != nil {
		g.stop(0)
		g.close()
		return nil, exitError{exitRunFailure, err}
	}
	return g, nil
}

// start has the shell run a script that has no #! line, as execvp does.
func start(args []string, attributes *syscall.SysProcAttr) (pid int, err error) {
	path, err := exec.LookPath(args[0])
	if err != nil {
		return 0, err
	}
	how := &os.ProcAttr{Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}, Sys: attributes}
	process, err := os.StartProcess(path, args, how)
	if errors.Is(err, syscall.ENOEXEC) {
		process, err = os.StartProcess("/bin/sh", append([]string{"sh", path}, args[1:]...), how)
	}
	if err != nil {
		return 0, err
	}
	return process.Pid, nil
}

// inheritablePipe returns a descriptor that children inherit, and closes released when all its copies are closed.
func inheritablePipe(released chan<- struct{}) (int, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	defer func() { _ = w.Close() }()
	go func() {
		_, _ = io.Copy(io.Discard, r)
		_ = r.Close()
		close(released)
	}()
	const lowest = 10 // scripts use those below
	return unix.FcntlInt(w.Fd(), unix.F_DUPFD, lowest)
}

// reap collects the children that have ended, and reports whether one has stopped for want of the terminal.
func (g *group) reap() (wantsTerminal bool) {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG|syscall.WUNTRACED, nil)
		switch {
		case err != nil || pid == 0:
			return wantsTerminal
		case status.Stopped():
			wantsTerminal = wantsTerminal || status.StopSignal() == syscall.SIGTTIN || status.StopSignal() == syscall.SIGTTOU
		case pid == g.id:
			g.exited, g.status = true, status
		}
	}
}

func (g *group) signal(s syscall.Signal) {
	if !g.gone {
		err := syscall.Kill(-g.id, s)
		g.gone = g.exited && errors.Is(err, syscall.ESRCH)
	}
}

// ended reports whether the command and all its children have.
func (g *group) ended() bool {
	g.signal(0)
	select {
	case <-g.released:
		return g.gone
	default:
		return false
	}
}

// stop asks the group to end, kills what is left of it after grace, and waits for the command.
func (g *group) stop(grace time.Duration) {
	g.signal(syscall.SIGTERM)
	g.signal(syscall.SIGCONT)
	for end := time.Now().Add(grace); !g.gone && time.Now().Before(end); time.Sleep(pollInterval) {
		g.reap()
		g.signal(0)
	}
	g.signal(syscall.SIGKILL)
	for g.reap(); !g.exited; g.reap() {
		<-g.changed
	}
}

func (g *group) close() {
	signal.Stop(g.changed)
	g.guard.dismiss()
}

func (g *group) outcome() error {
	if g.status.Signaled() {
		return exitError{code: 128 + int(g.status.Signal())}
	}
	if code := g.status.ExitStatus(); code != 0 {
		return exitError{code: code}
	}
	return nil
}
