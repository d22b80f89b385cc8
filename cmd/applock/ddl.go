package main

import (
	"cmp"
	"flag"
	"fmt"
	"strings"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
)

const ddlHelp = `Usage: applock ddl [flags] dialect [once] [outbox] [locks]

Prints the SQL that creates the tables, for a migration file; by default those of once and outbox.
locks is that of applock.LockTable, which -lock-table also adds. The dialect is sqlserver, postgres, mysql or
sqlite. It connects to nothing.
`

// dialectNames has the names that migration tools and drivers use for GORM's dialects.
var dialectNames = map[string]string{"postgresql": "postgres", "pgx": "postgres", "mariadb": "mysql", "mssql": "sqlserver", "sqlite3": "sqlite"}

func ddl(flags *flag.FlagSet) func(invocation) error {
	name := flags.String("table", "", "the table's `name`, or schema.name, if it is not the default")
	column := flags.String("upgrade", "", "print what adds this `column` to an older outbox table: not_before or headers")
	goose := flags.Bool("goose", false, "start with the line that goose needs")
	return func(in invocation) error {
		args := in.names()
		if len(args) == 0 {
			return usageError("ddl takes a dialect: sqlserver, postgres, mysql or sqlite")
		}
		dialect, tables := strings.ToLower(withoutSecrets(args[0])), args[1:]
		if len(tables) == 0 {
			tables = []string{"once", "outbox"}
			if in.lockTable != "" {
				tables = append(tables, "locks")
			}
		}
		if *name != "" && len(tables) > 1 {
			return usageError("-table names one table; say which, as in applock ddl -table events postgres outbox")
		}
		var parts []string
		if *goose {
			parts = append(parts, "-- +goose Up\n")
		}
		for _, table := range tables {
			name := *name
			if table == "locks" {
				name = cmp.Or(name, in.lockTable)
			}
			script, err := scriptOf(cmp.Or(dialectNames[dialect], dialect), table, name, *column)
			if err != nil {
				return exitError{exitUsage, err}
			}
			parts = append(parts, script)
		}
		_, err := fmt.Print(strings.Join(parts, "\n"))
		return err
	}
}

func scriptOf(dialect, table, name, column string) (string, error) {
	switch {
	case table == "outbox" && column != "":
		return cmp.Or(outbox.Table(name), outbox.DefaultTable).UpgradeScript(dialect, column)
	case column != "":
		return "", fmt.Errorf("-upgrade is only for outbox; write applock ddl -upgrade headers %s outbox", dialect)
	case table == "outbox":
		return cmp.Or(outbox.Table(name), outbox.DefaultTable).Script(dialect)
	case table == "once":
		return cmp.Or(once.Table(name), once.DefaultTable).Script(dialect)
	case table == "locks":
		return applock.LockTableDDL(dialect, name)
	default:
		return "", fmt.Errorf("unknown table %s; give once, outbox or locks, and a name of your own with -table", withoutSecrets(table))
	}
}
