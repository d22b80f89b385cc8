package testdb

import (
	"os"
	"syscall"
)

// nobody is whom the servers run as if the tests run as root, which they refuse.
const nobody = 65534

func serverAttributes(program string) *syscall.SysProcAttr {
	attributes := &syscall.SysProcAttr{Pdeathsig: crashSignal(program)}
	if os.Geteuid() == 0 {
		attributes.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return attributes
}

func handOver(path string) error {
	if os.Geteuid() != 0 {
		return nil
	}
	return os.Chown(path, nobody, nobody)
}

// crashSignal is an immediate shutdown, which also ends a server's children, or a kill.
func crashSignal(program string) syscall.Signal {
	if program == "postgres" || program == "pgpool" {
		return syscall.SIGQUIT
	}
	return syscall.SIGKILL
}
