// As a shell does, run finds a command through a relative entry of PATH.
//go:debug execerrdot=0

// Applock lists the application locks of a database, ends their holders, runs a command under a
// lock, and looks after an outbox. Run applock -h for its usage.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/engine/table"
)

// commands are in the order of the usage.
var commands = []command{
	{"ls", "list holders and waiters, and who blocks whom", lsHelp, ls},
	{"kill", "end the holders of a name, or one session, after asking", killHelp, kill},
	{"run", "run a command under a lock, like flock across machines, or once per period", runHelp, run},
	{"check", "see whether locks work on this server, and what to change first", checkHelp, check},
	{"key", "show a name's key on each server, and SQL that takes the lock", keyHelp, key},
	{"ddl", "print the SQL that creates the library's tables", ddlHelp, ddl},
	{"backlog", "count an outbox's pending messages and dead letters", backlogHelp, backlog},
	{"dead", "list an outbox's dead letters", deadHelp, dead},
	{"requeue", "have dead letters tried again", requeueHelp, requeue},
	{"discard", "delete dead letters", discardHelp, discard},
}

func printUsage() {
	fmt.Print("Usage: applock COMMAND [flags] [arguments]\n\nCommands:\n")
	for _, c := range commands {
		fmt.Printf("  %-9s %s\n", c.name, c.summary)
	}
	fmt.Print(usageNotes)
}

const usageNotes = `
The database comes from -dsn or APPLOCK_DSN, in any of these forms:
  postgres://user:password@host:5432/db         host=... user=... password=... dbname=...
  mysql://user:password@host:3306/db            user:password@tcp(host:3306)/db
  sqlserver://user:password@host?database=db    server=...;user id=...;password=...;database=...
  sqlite:path/to/file                           app.db

Run applock COMMAND -h for its flags and exit codes.
`

// Exit codes. Those of run are unlikely to be its command's.
const (
	exitFailure    = 1
	exitUsage      = 2
	exitBusy       = 75
	exitLost       = 76
	exitRunFailure = 125
	exitCannotRun  = 126
	exitNotFound   = 127
)

// exitError ends the program with a code, and with a message unless err is nil.
type exitError struct {
	code int
	err  error
}

func (e exitError) Error() string { return fmt.Sprint(e.err) }

func usageError(format string, args ...any) error {
	return exitError{exitUsage, fmt.Errorf(format, args...)}
}

// command is a subcommand. Its setup declares its flags, and returns what to do once they are parsed.
type command struct {
	name, summary, help string
	setup               func(*flag.FlagSet) func(invocation) error
}

// invocation is what all commands are given.
type invocation struct {
	dsn, principal string
	singleWriter   bool
	// lockTable is empty for the server's own locks.
	lockTable       string
	keepServerLocks bool
	// args come before any "--", and rest after it.
	args, rest []string
}

func (in invocation) names() []string { return slices.Concat(in.args, in.rest) }

func main() {
	err := dispatch(os.Args[1:])
	if err == nil {
		return
	}
	exit := exitError{exitFailure, err}
	if errors.Is(err, applock.ErrInvalid) {
		exit.code = exitUsage
	}
	errors.As(err, &exit)
	if exit.err != nil {
		warn(exit.err)
	}
	raiseInterrupt(err)
	os.Exit(exit.code)
}

func dispatch(args []string) error {
	in := invocation{dsn: os.Getenv("APPLOCK_DSN")}
	flags := flag.NewFlagSet("applock", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	// A Func flag has no default for the help to print.
	flags.Func("dsn", "the `database`; other users can see a flag, so prefer APPLOCK_DSN", func(dsn string) error { in.dsn = dsn; return nil })
	flags.StringVar(&in.principal, "principal", "public", "the `name` that the application gives to applock.Principal")
	flags.BoolVar(&in.singleWriter, "single-writer", false, "all clients reach the same node of a cluster, as applock.SingleWriter promises")
	flags.Func("lock-table", "the `table` of an application that uses applock.LockTable, usually "+table.DefaultName, func(name string) error {
		in.lockTable = cmp.Or(name, table.DefaultName)
		return nil
	})
	flags.BoolVar(&in.keepServerLocks, "keep-server-locks", false, "with -lock-table, use the server's locks too, as applock.KeepServerLocks does")
	if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) || flags.Arg(0) == "help" && flags.NArg() == 1 {
		printUsage()
		return nil
	} else if err != nil {
		return usageError("%s; run applock -h", withoutSecrets(err.Error()))
	}
	if args = flags.Args(); len(args) == 0 {
		return usageError("give a command; run applock -h for the list")
	} else if args[0] == "help" {
		args = []string{args[1], "-h"}
	}
	found := slices.IndexFunc(commands, func(c command) bool { return c.name == args[0] })
	if found < 0 {
		return usageError("unknown command %s; run applock -h for the list", withoutSecrets(args[0]))
	}
	cmd := commands[found]
	action := cmd.setup(flags)
	if err := in.parse(flags, args[1:]); errors.Is(err, flag.ErrHelp) {
		fmt.Print(cmd.help, "\nFlags:\n")
		flags.SetOutput(os.Stdout)
		flags.PrintDefaults()
		return nil
	} else if err != nil {
		return usageError("%s; run applock %s -h", withoutSecrets(err.Error()), args[0])
	}
	if slices.Contains(in.args, "") {
		return usageError("the name is empty")
	} else if in.principal == "" {
		return usageError("-principal is empty")
	} else if in.keepServerLocks && in.lockTable == "" {
		return usageError("-keep-server-locks needs -lock-table")
	}
	return action(in)
}

// parse takes flags both before and after the arguments.
func (in *invocation) parse(flags *flag.FlagSet, args []string) error {
	if i := slices.Index(args, "--"); i >= 0 {
		args, in.rest = args[:i], args[i+1:]
	}
	for {
		if err := flags.Parse(args); err != nil || flags.NArg() == 0 {
			return err
		}
		in.args, args = append(in.args, flags.Arg(0)), flags.Args()[1:]
	}
}

var likeDSN = regexp.MustCompile(`(?s)\S*[@=].*`)

// withoutSecrets cuts a complaint about an argument short where a misplaced DSN may begin.
func withoutSecrets(message string) string { return likeDSN.ReplaceAllString(message, "...") }

// warn prints an error on one line.
func warn(err error) {
	message := strings.Join(strings.Fields(strings.ReplaceAll(err.Error(), "\n", "; ")), " ")
	fmt.Fprintln(os.Stderr, "applock:", printable(strings.TrimPrefix(message, "applock: ")))
}
