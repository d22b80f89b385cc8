package main

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// guard kills a process group if this program is killed, which frees the lock. It is a pipe whose
// ends have the kernel send SIGKILL when the other closes, so no process has to survive for it.
type guard struct{ ends [2]int }

func newGuard() (*guard, error) {
	// Orphans become this program's children. A container may have nobody else to collect them,
	// and until then they count as members of the group.
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	g := new(guard)
	return g, unix.Pipe2(g.ends[:], unix.O_CLOEXEC)
}

// prepare covers the time until watch.
func (*guard) prepare(attributes *syscall.SysProcAttr) { attributes.Pdeathsig = syscall.SIGKILL }

func (g *guard) watch(group int) error {
	// A group whose command has exited still exists, as nobody has collected that yet.
	return errors.Join(g.set(unix.F_SETOWN, -group), g.set(unix.F_SETSIG, int(unix.SIGKILL)), g.set(unix.F_SETFL, unix.O_ASYNC))
}

func (g *guard) dismiss() { _ = g.set(unix.F_SETFL, 0) }

func (g *guard) set(command, value int) error {
	for _, end := range g.ends {
		if _, err := unix.FcntlInt(uintptr(end), command, value); err != nil {
			return err
		}
	}
	return nil
}
