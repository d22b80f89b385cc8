//go:build unix && !linux

package main

import (
	"fmt"
	"io"
	"os/exec"
	"syscall"
)

// guard kills a process group if this program is killed, which frees the lock. It is a shell that
// waits for the end of its input, so killing this program by name spares it.
type guard struct{ input io.WriteCloser }

func newGuard() (*guard, error) {
	shell := exec.Command("/bin/sh", "-c", `read group && ! read dismissed && kill -s KILL -- "-$group"`)
	shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	input, err := shell.StdinPipe()
	if err != nil {
		return nil, err
	}
	return &guard{input}, shell.Start()
}

func (*guard) prepare(*syscall.SysProcAttr) {}

func (g *guard) watch(group int) error {
	_, err := fmt.Fprintln(g.input, group)
	return err
}

func (g *guard) dismiss() {
	_, _ = fmt.Fprint(g.input, "\n\n")
	_ = g.input.Close()
}
