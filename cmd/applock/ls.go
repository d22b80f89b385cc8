package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

const lsHelp = `Usage: applock ls [flags] [name...]

Lists the holders and waiters of the names, or of every lock of the database, oldest first.

NAME is the server's key where the name cannot be read: give the name, or have the application
use applock.Announce(). A ? after it marks a row that may be for another name. AGE is that of the
transaction. If a grant or setting would show more, a line on standard error names it.

With -lock-table it lists the leases of session locks. Transaction locks and waiters do not show.
`

const watchInterval = 2 * time.Second

func ls(flags *flag.FlagSet) func(invocation) error {
	asJSON := flags.Bool("json", false, "print a JSON array on one line")
	watch := flags.Bool("watch", false, "list again every "+watchInterval.String()+", until interrupted")
	return func(in invocation) error {
		db, err := in.connectForSessions()
		if err != nil {
			return err
		}
		show := printTable
		if *asJSON {
			show = printJSON[[]row]
		}
		for {
			infos, err := applock.Inspect(db, in.names()...)
			if *watch && !*asJSON {
				printWatchHeading()
			}
			if !failed(err) {
				if err := show(rowsOf(infos)); err != nil {
					return err
				}
			} else if !*watch || errors.Is(err, applock.ErrInvalid) {
				return err
			}
			if err != nil {
				warn(err)
			}
			if !*watch {
				return nil
			}
			time.Sleep(watchInterval)
		}
	}
}

// failed tells an error of Inspect from its note that a grant or setting would show more.
func failed(err error) bool { return err != nil && !errors.As(err, new(engine.IncompleteError)) }

// inspect lists locks, and prints the note of an incomplete list.
func inspect(db *gorm.DB, names ...string) ([]applock.LockInfo, error) {
	infos, err := applock.Inspect(db, names...)
	if failed(err) {
		return nil, err
	} else if err != nil {
		warn(err)
	}
	return infos, nil
}

// row is a line of the list.
type row struct {
	Name       string  `json:"name"`
	Key        string  `json:"key"`
	Inexact    bool    `json:"inexact"`
	Granted    bool    `json:"granted"`
	Mode       string  `json:"mode"`
	AgeSeconds float64 `json:"age_seconds"`
	Session    int64   `json:"session"`
	BlockedBy  []int64 `json:"blocked_by"`
	Host       string  `json:"host"`
	Program    string  `json:"program"`
}

func rowsOf(infos []applock.LockInfo) []row {
	byKey := map[string][]applock.LockInfo{}
	for _, info := range infos {
		byKey[info.Key] = append(byKey[info.Key], info)
	}
	rows := []row{}
	for _, info := range infos {
		rows = append(rows, row{info.Resource, info.Key, info.Inexact, info.Granted, info.Mode.String(), info.Age.Seconds(),
			info.SessionID, blockers(info, byKey[info.Key]), info.Host, info.Program})
	}
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(b.AgeSeconds, a.AgeSeconds) })
	return rows
}

// blockers returns the holders whose mode keeps a waiter out or, if none does, the waiters whose mode does.
func blockers(waiter applock.LockInfo, sameLock []applock.LockInfo) []int64 {
	holders, waiters := []int64{}, []int64{}
	if waiter.Granted {
		return holders
	}
	for _, other := range sameLock {
		switch {
		case other.SessionID == waiter.SessionID || lock.Mode(other.Mode).Compatible(lock.Mode(waiter.Mode)):
		case other.Granted:
			holders = append(holders, other.SessionID)
		case other.Age >= waiter.Age:
			waiters = append(waiters, other.SessionID)
		}
	}
	if len(holders) == 0 {
		return waiters
	}
	return holders
}

func printTable(rows []row) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "NAME\tSTATE\tMODE\tAGE\tSESSION\tBLOCKED BY\tHOST\tPROGRAM")
	for _, r := range rows {
		name, state := printable(r.Name), "waits"
		if r.Inexact {
			name += " ?"
		}
		if r.Granted {
			state = "holds"
		}
		age := "-" // the server does not tell
		if r.AgeSeconds > 0 {
			age = time.Duration(r.AgeSeconds * float64(time.Second)).Round(100 * time.Millisecond).String()
		}
		session := "-" // a lease has none
		if r.Session != 0 {
			session = strconv.FormatInt(r.Session, 10)
		}
		blockedBy := strings.ReplaceAll(strings.Trim(fmt.Sprint(r.BlockedBy), "[]"), " ", ",")
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", name, state, r.Mode, age, session,
			cmp.Or(blockedBy, "-"), cmp.Or(printable(r.Host), "-"), cmp.Or(printable(r.Program), "-"))
	}
	return table.Flush()
}

func printWatchHeading() {
	if out, err := os.Stdout.Stat(); err == nil && out.Mode()&os.ModeCharDevice != 0 {
		fmt.Print("\x1b[H\x1b[2J") // clears the terminal
	}
	fmt.Println(time.Now().Format(time.DateTime))
}
