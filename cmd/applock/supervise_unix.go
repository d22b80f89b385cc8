//go:build unix

package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"
	"time"
)

var forwarded = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGWINCH}

// pollInterval is for what no signal announces: a group's end, and a move to the foreground.
const pollInterval = 10 * time.Millisecond

// supervise runs the job until it ends, and stops it if ctx ends first.
func (j job) supervise(ctx context.Context) error {
	signals := make(chan os.Signal, len(forwarded))
	for _, s := range forwarded {
		if !signal.Ignored(s) { // as by nohup
			signal.Notify(signals, s)
		}
	}
	defer signal.Stop(signals)
	tty := openTerminal()
	defer tty.close()
	g, err := startGroup(j.args, tty)
	if err != nil {
		return err
	}
	defer g.close()

	var gotInterrupt, commandWaits bool
	var notice <-chan time.Time
	for {
		var poll <-chan time.Time
		if g.exited || commandWaits {
			poll = time.After(pollInterval)
		}
		select {
		case <-ctx.Done():
			g.stop(j.grace)
			return g.outcome()
		case s := <-signals:
			gotInterrupt = gotInterrupt || s == syscall.SIGINT
			g.signal(s.(syscall.Signal))
			if commandWaits {
				g.signal(syscall.SIGCONT) // a stopped process acts on no signal
			}
		case <-tty.wanted:
			tty.takeBack()
		case <-g.changed:
			wasRunning := !g.exited
			stopped := g.reap()
			if stopped && !commandWaits && !tty.inForeground() {
				tty.warn("the command waits for the terminal, and has the lock; bring it to the foreground")
			}
			commandWaits = commandWaits || stopped
			if wasRunning && g.exited {
				notice = time.After(time.Second)
			}
		case <-notice:
			tty.warn("the command has exited; keeping the lock until its children have, which -close turns off")
		case <-poll:
		}
		if commandWaits && tty.inForeground() {
			tty.lend(g.id)
			g.signal(syscall.SIGCONT)
			commandWaits = false
		}
		if g.exited && (j.leavesChildren || g.ended()) {
			break
		}
	}
	if g.status.Signaled() && g.status.Signal() == syscall.SIGINT && tty.file != nil {
		if gotInterrupt {
			return interrupted{g.outcome(), os.Getpid()}
		} else if tty.lent() {
			return interrupted{g.outcome(), -syscall.Getpgrp()} // Ctrl-C has reached only the command's group
		}
	}
	return g.outcome()
}

// interrupted is the outcome of a command that Ctrl-C has ended. target has yet to get the signal.
type interrupted struct {
	error
	target int
}

func (i interrupted) Unwrap() error { return i.error }

// raiseInterrupt ends the program as Ctrl-C would have, if err says so. Only then does a shell
// abandon the script or loop that ran it.
func raiseInterrupt(err error) {
	var i interrupted
	if errors.As(err, &i) {
		_ = syscall.Kill(i.target, syscall.SIGINT)
		time.Sleep(time.Second) // another thread may get the signal
	}
}
