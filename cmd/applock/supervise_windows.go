package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
)

// supervise runs the command until it exits. If ctx ends first, it kills the command and its
// children at once, as Windows cannot ask a console program to end.
func (j job) supervise(ctx context.Context) error {
	signal.Notify(make(chan os.Signal, 1), os.Interrupt) // the console sends Ctrl-C to the command too
	cmd := exec.CommandContext(ctx, j.args[0], j.args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Cancel = func() error {
		_ = exec.Command("taskkill", "/T", "/F", "/PID", strconv.Itoa(cmd.Process.Pid)).Run()
		return cmd.Process.Kill()
	}
	if err := cmd.Start(); err != nil {
		return cannotStart(err)
	}
	err := cmd.Wait()
	if exit := new(exec.ExitError); errors.As(err, &exit) {
		return exitError{code: exit.ExitCode()}
	}
	return err
}

func raiseInterrupt(error) {}
