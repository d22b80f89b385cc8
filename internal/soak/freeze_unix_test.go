//go:build unix

package soak_test

import (
	"syscall"

	"github.com/stretchr/testify/require"
)

// freeze returns once the system has confirmed that the process is stopped.
func (p *process) freeze() (thaw func()) {
	require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	_, err := syscall.Wait4(p.cmd.Process.Pid, &status, syscall.WUNTRACED, nil)
	require.NoError(p.t, err)
	require.False(p.t, status.Exited(), "a worker ended by itself")
	return func() { require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGCONT)) }
}
