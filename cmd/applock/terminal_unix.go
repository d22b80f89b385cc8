//go:build unix

package main

import (
	"errors"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
)

// terminal is the controlling terminal. Only one process group can read it, and the command's is
// not that of this program and the rest of its pipeline. So it goes to whichever last asked for it.
type terminal struct {
	file *os.File // nil if there is none
	// wanted says that a process of this program's group has stopped for want of the terminal.
	wanted   chan os.Signal
	borrower int
}

func openTerminal() *terminal {
	t := &terminal{wanted: make(chan os.Signal, 1)}
	t.file, _ = os.Open("/dev/tty")
	t.listen()
	return t
}

// listen keeps this program, and so its heartbeat, from being stopped with the rest of its group.
func (t *terminal) listen() { signal.Notify(t.wanted, syscall.SIGTTIN, syscall.SIGTTOU) }

// close takes the terminal back. Later messages are printed even from the background.
func (t *terminal) close() {
	t.takeBack()
	signal.Ignore(syscall.SIGTTOU)
}

// warn prints even from the background of a terminal that has tostop set.
func (t *terminal) warn(message string) {
	signal.Ignore(syscall.SIGTTOU)
	defer t.listen()
	warn(errors.New(message))
}

// foreground returns the group that has the terminal, or 0 if file is not the controlling terminal.
func foreground(file *os.File) int {
	group, err := unix.IoctlGetInt(int(file.Fd()), unix.TIOCGPGRP)
	if err != nil {
		return 0
	}
	return int(int32(group))
}

// interactive reports whether the command should have the terminal from its start.
func (t *terminal) interactive() bool {
	return t.inForeground() && foreground(os.Stdin) != 0 && foreground(os.Stdout) != 0
}

func (t *terminal) inForeground() bool {
	return t.file != nil && foreground(t.file) == syscall.Getpgrp()
}

func (t *terminal) lent() bool { return t.borrower != 0 && foreground(t.file) == t.borrower }

func (t *terminal) lend(group int) {
	t.borrower = group
	t.setForeground(group)
}

// takeBack leaves alone a terminal that the shell has taken meanwhile.
func (t *terminal) takeBack() {
	if t.lent() {
		t.setForeground(syscall.Getpgrp())
		_ = syscall.Kill(0, syscall.SIGCONT)
	}
}

func (t *terminal) setForeground(group int) {
	signal.Ignore(syscall.SIGTTOU) // or the call fails in the background
	defer t.listen()
	_ = unix.IoctlSetPointerInt(int(t.file.Fd()), unix.TIOCSPGRP, group)
}
