//go:build !linux

package testdb

import (
	"os"
	"syscall"
)

func serverAttributes(string) *syscall.SysProcAttr { return nil }

func handOver(string) error { return nil }

func crashSignal(string) os.Signal { return os.Kill }
