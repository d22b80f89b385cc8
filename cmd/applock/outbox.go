package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/outbox"
)

const backlogHelp = `Usage: applock backlog [flags]

Counts an outbox's pending messages and dead letters. AGE is that of the oldest pending message.
`

const deadHelp = `Usage: applock dead [flags]

Lists an outbox's dead letters, oldest first. Each blocks the later messages of its key until you
requeue or discard it.
`

const requeueHelp = `Usage: applock requeue [flags] id...

Has the relays try dead letters again. Each keeps its position in its key's order.
The exit code is 0 only if each ID was a dead letter's.
`

const discardHelp = `Usage: applock discard [flags] id...

Deletes dead letters for good, so that the later messages of their keys are delivered.
The exit code is 0 only if each ID was a dead letter's.
`

func outboxFlag(flags *flag.FlagSet) *outbox.Table {
	return (*outbox.Table)(flags.String("table", string(outbox.DefaultTable), "the outbox's `table`"))
}

// connectWithoutArguments is for a command that takes only flags.
func (in invocation) connectWithoutArguments(command string) (*gorm.DB, error) {
	if len(in.names()) > 0 {
		return nil, usageError("%s takes no arguments; run applock %[1]s -h", command)
	}
	return in.connect()
}

// backlogRow is outbox.Stats in JSON.
type backlogRow struct {
	Pending    int64   `json:"pending"`
	Dead       int64   `json:"dead"`
	AgeSeconds float64 `json:"age_seconds"`
}

func backlog(flags *flag.FlagSet) func(invocation) error {
	table, asJSON := outboxFlag(flags), flags.Bool("json", false, "print a JSON object")
	return func(in invocation) error {
		db, err := in.connectWithoutArguments("backlog")
		if err != nil {
			return err
		}
		stats, err := table.Backlog(db)
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(backlogRow{stats.Pending, stats.Dead, stats.Age.Seconds()})
		}
		out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
		_, _ = fmt.Fprintf(out, "PENDING\tDEAD\tAGE\n%d\t%d\t%s\n", stats.Pending, stats.Dead, stats.Age.Round(100*time.Millisecond))
		return out.Flush()
	}
}

// deadRow is an outbox.DeadLetter in JSON.
type deadRow struct {
	ID        string    `json:"id"`
	Topic     string    `json:"topic"`
	Key       string    `json:"key"`
	Payload   []byte    `json:"payload"`
	Added     time.Time `json:"added"`
	Attempts  int       `json:"attempts"`
	LastError string    `json:"last_error"`
}

func dead(flags *flag.FlagSet) func(invocation) error {
	table, asJSON := outboxFlag(flags), flags.Bool("json", false, "print a JSON array on one line, with the payloads in base64")
	limit := flags.Int("limit", 100, "list at most this `number`")
	return func(in invocation) error {
		db, err := in.connectWithoutArguments("dead")
		if err != nil {
			return err
		}
		letters, err := table.DeadLetters(db, *limit)
		if err != nil {
			return err
		}
		if len(letters) == *limit {
			warn(fmt.Errorf("there may be more than these %d; raise -limit", *limit))
		}
		rows := []deadRow{}
		for _, l := range letters {
			rows = append(rows, deadRow{l.ID, l.Topic, l.Key, l.Payload, l.Added.UTC(), l.Attempts, l.LastError})
		}
		if *asJSON {
			return printJSON(rows)
		}
		out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
		_, _ = fmt.Fprintln(out, "ID\tTOPIC\tKEY\tADDED\tATTEMPTS\tLAST ERROR")
		for _, r := range rows {
			_, _ = fmt.Fprintf(out, "%s\t%s\t%s\t%s\t%d\t%s\n", printable(r.ID), cmp.Or(printable(r.Topic), "-"), cmp.Or(printable(r.Key), "-"),
				r.Added.Format(time.RFC3339), r.Attempts, printable(r.LastError))
		}
		return out.Flush()
	}
}

func requeue(flags *flag.FlagSet) func(invocation) error {
	return changeDead(outboxFlag(flags), "Requeued", outbox.Table.Requeue)
}

func discard(flags *flag.FlagSet) func(invocation) error {
	return changeDead(outboxFlag(flags), "Discarded", outbox.Table.Discard)
}

func changeDead(table *outbox.Table, done string, change func(outbox.Table, *gorm.DB, ...string) (int64, error)) func(invocation) error {
	return func(in invocation) error {
		ids := slices.Compact(slices.Sorted(slices.Values(in.names())))
		if len(ids) == 0 {
			return usageError("give the IDs of dead letters, from applock dead")
		}
		db, err := in.connect()
		if err != nil {
			return err
		}
		n, err := change(*table, db, ids...)
		if n > 0 {
			fmt.Printf("%s %d.\n", done, n)
		}
		if others := int64(len(ids)) - n; err == nil && others > 0 {
			return fmt.Errorf("no dead letter in %s for %d of the %d IDs", *table, others, len(ids))
		}
		return err
	}
}
