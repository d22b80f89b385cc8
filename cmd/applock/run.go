package main

import (
	"context"
	"errors"
	"flag"
	"io/fs"
	"os/exec"
	"strconv"
	"time"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
)

const runHelp = `Usage: applock run [flags] name -- command [argument...]

Waits for a session lock on the name, and holds it until the command and its children have exited.
The command gets this program's input, output, terminal and signals. If the lock is lost, the
command and its children are told to stop, and killed after -grace.

With -once-per, a command that exits with 0 is recorded for the period in which this program
started, by the database's clock in UTC. If the period is recorded, the command does not run, and
the exit code is 0. A command that fails leaves the period open.

The exit code is the command's, 128 plus the number of the signal that ended it, or:
  75   the name stayed busy for -timeout, and the command did not run
  76   the lock was lost, or the period could not be recorded
  125  the lock could not be requested
  126  the command could not be started
  127  the command was not found
`

// job is what runs under the lock.
type job struct {
	args  []string
	grace time.Duration
	// leavesChildren ends the job with the command itself.
	leavesChildren bool
}

func run(flags *flag.FlagSet) func(invocation) error {
	timeout, heartbeat, grace := applock.Forever, 2*time.Second, time.Duration(-1)
	flags.Func("timeout", "give up after this `time`, such as 30s; 0 does not wait (default: no limit)", setDuration(&timeout))
	flags.Func("heartbeat", "the `time` between checks of the lock; a loss shows within two, and a lease lasts five (default 2s)", setDuration(&heartbeat))
	flags.Func("grace", "the `time` that the command has to stop after a loss (default 5s; with -lock-table, half a heartbeat)", setDuration(&grace))
	slots := flags.Int("slots", 1, "let this `number` of commands hold the name at once")
	announce := flags.Bool("announce", false, "let ls, and the server's other users, read the name")
	leave := flags.Bool("close", false, "free the lock when the command exits, even if its children run on, as a daemon does")
	var period time.Duration
	flags.Func("once-per", "run the command only until it has succeeded in this `period`, such as 1h", setPeriod(&period))
	table := flags.String("once-table", string(once.DefaultTable), "the `table` that records the periods; it is created if it is missing")
	return func(in invocation) error {
		if len(in.args) != 1 || len(in.rest) == 0 {
			return usageError("run takes a name, then --, then a command; run applock run -h")
		}
		if *slots < 1 {
			return usageError("-slots must be at least 1")
		} else if heartbeat == 0 {
			return usageError("-heartbeat must be more than 0")
		} else if period != 0 && *slots > 1 {
			return usageError("-once-per runs one command at a time, so it takes no -slots")
		} else if period == 0 && *table != string(once.DefaultTable) {
			return usageError("-once-table needs -once-per")
		}
		if _, err := exec.LookPath(in.rest[0]); err != nil {
			return cannotStart(err)
		}
		db, err := in.connectForSessions()
		if errors.Is(err, applock.ErrInvalid) {
			return err
		} else if err != nil {
			return exitError{exitRunFailure, err}
		}
		r := request{db, in.args[0], []applock.Option{applock.Heartbeat(heartbeat), applock.Slots(*slots)}}
		if *announce {
			r.opts = append(r.opts, applock.Announce())
		}
		if err := r.check(); err != nil {
			return err
		}
		if grace < 0 && in.lockTable != "" {
			grace = heartbeat / 2 // the lease can end one heartbeat after the loss
		} else if grace < 0 {
			grace = 5 * time.Second
		}
		j := job{in.rest, grace, *leave}
		if period != 0 {
			return r.oncePer(period, once.Table(*table), timeout, j)
		}
		return r.hold(context.Background(), timeout, j)
	}
}

// setDuration also takes a plain number of seconds, as flock does.
func setDuration(d *time.Duration) func(string) error {
	return func(text string) (err error) {
		if _, err := strconv.ParseFloat(text, 64); err == nil {
			text += "s"
		}
		if *d, err = time.ParseDuration(text); err != nil || *d < 0 {
			return errors.New("write a time such as 30s or 5m")
		}
		return nil
	}
}

func cannotStart(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitError{exitNotFound, err}
	}
	return exitError{exitCannotRun, err}
}
