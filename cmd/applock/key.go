package main

import (
	"cmp"
	"flag"
	"fmt"

	"github.com/gorm-applock/applock/internal/engine/dialect"
	"github.com/gorm-applock/applock/internal/lock"
)

const keyHelp = `Usage: applock key [flags] name

Shows what each server sees for the name, and SQL that takes the same lock by hand. It connects
to nothing.
`

func key(flags *flag.FlagSet) func(invocation) error {
	database := flags.String("database", "", "the database's `name`, which is part of MySQL's key (default: the DSN's)")
	return func(in invocation) error {
		names := in.names()
		if len(names) != 1 {
			return usageError("key takes one name; run applock key -h")
		}
		if in.lockTable != "" {
			return usageError("key shows the server's own locks, which do not exclude those of -lock-table; use applock run")
		}
		if err := cmp.Or(lock.CheckName(names[0]), lock.CheckName(in.principal)); err != nil {
			return exitError{exitUsage, err}
		}
		if *database == "" && in.dsn != "" {
			t, err := parseDSN(in.dsn)
			if err != nil {
				return exitError{exitUsage, err}
			}
			*database = t.database
		}
		for _, way := range dialect.ByHand(lock.Key{Name: names[0], Principal: in.principal}, *database) {
			_, err := fmt.Printf("-- %s: %s\n%s\n-- To release it:\n%s\n\n",
				way.Server, cmp.Or(printable(way.Key), "the key depends on the database; pass -database"), way.Take, way.Release)
			if err != nil {
				return err
			}
		}
		return nil
	}
}
