package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/dialect"
)

const checkHelp = `Usage: applock check [flags]

Run it before a rollout, with the application's DSN and options. It takes each kind of lock on a
random name, and sees a second connection refused. It prints the server and its role, any proxy that
it can see, the isolation level, the setting that ends a frozen holder, and whether commits are
synchronous, each with what to do, if anything.

Exit codes: 0 locks work, whatever the advice; 1 they are refused, or the check failed; 2 bad usage.
`

const checkTimeout = 30 * time.Second

// checkReport is the JSON form.
type checkReport struct {
	OK bool `json:"ok"`
	// Refusal is why locks do not work.
	Refusal  string    `json:"refusal,omitempty"`
	Findings []finding `json:"findings"`
}

type finding struct {
	Topic  string `json:"topic"`
	Value  string `json:"value"`
	Advice string `json:"advice,omitempty"`
}

func check(flags *flag.FlagSet) func(invocation) error {
	asJSON := flags.Bool("json", false, "print a JSON object on one line")
	return func(in invocation) error {
		if len(in.names()) > 0 {
			return usageError("check takes no arguments")
		}
		db, err := in.connect()
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(context.Background(), checkTimeout)
		defer cancel()
		report, show := checkServer(db.WithContext(ctx), dialect.Table{Name: in.lockTable, KeepServerLocks: in.keepServerLocks}), printReport
		if *asJSON {
			show = printJSON[checkReport]
		}
		if err := show(report); err != nil || report.OK {
			return err
		}
		return exitError{code: exitFailure}
	}
}

func checkServer(db *gorm.DB, table dialect.Table) checkReport {
	report := checkReport{OK: true, Findings: []finding{}}
	if err := applock.Check(db); err != nil {
		var refusal *applock.Error
		if errors.As(err, &refusal) { // without the random name
			err = refusal.Err
		}
		report.OK, report.Refusal = false, strings.TrimPrefix(err.Error(), "applock: ")
	}
	found, err := survey(db, table)
	for _, f := range found {
		report.Findings = append(report.Findings, finding(f))
	}
	if err != nil {
		report.Findings = append(report.Findings, finding{Topic: "settings", Value: "not read: " + err.Error(), Advice: "Look them up by hand."})
	}
	return report
}

func survey(db *gorm.DB, table dialect.Table) ([]engine.Finding, error) {
	pool, err := db.DB()
	if err != nil {
		return nil, err
	}
	e, err := dialect.WithTable(db, pool, table)
	if err != nil {
		return nil, err
	}
	return e.Survey(db.Statement.Context, engine.Conn{Pool: db.ConnPool, Config: db.Config})
}

func printReport(report checkReport) error {
	locks := finding{Topic: "locks", Value: "work"}
	if !report.OK {
		locks.Value, locks.Advice = "REFUSED", report.Refusal
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, f := range append(report.Findings, locks) {
		_, _ = fmt.Fprintf(table, "%s\t%s\n", f.Topic, printable(f.Value))
		if f.Advice != "" {
			_, _ = fmt.Fprintf(table, "\t-> %s\n", printable(f.Advice))
		}
	}
	return table.Flush()
}
