package main

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
)

const connectTimeout = 10 * time.Second

// connect opens the database, with the plugin. The pool lasts until the program ends.
func (in invocation) connect() (*gorm.DB, error) {
	t, err := parseDSN(in.dsn)
	if err != nil {
		return nil, exitError{exitUsage, err}
	}
	pool := sql.OpenDB(t.connector)
	// Not every driver heeds a context while it logs in.
	answered := make(chan error, 1)
	go func() { answered <- pool.PingContext(context.Background()) }()
	select {
	case err = <-answered:
	case <-time.After(connectTimeout):
		err = fmt.Errorf("no answer within %s", connectTimeout)
	}
	if err != nil {
		message := err.Error()
		if t.password != "" {
			message = strings.ReplaceAll(message, t.password, "***")
		}
		return nil, fmt.Errorf("cannot connect: %s", message)
	}
	db, err := gorm.Open(t.dialector(pool), &gorm.Config{Logger: logger.Discard, DisableAutomaticPing: true})
	if err != nil {
		return nil, err
	}
	opts := []applock.Option{applock.Principal(in.principal)}
	if in.singleWriter {
		opts = append(opts, applock.SingleWriter())
	}
	if in.lockTable != "" {
		opts = append(opts, applock.LockTable(in.lockTable))
	}
	if in.keepServerLocks {
		opts = append(opts, applock.KeepServerLocks())
	}
	return db, db.Use(applock.New(opts...))
}

// connectForSessions is for a command that lists, ends or takes session locks.
func (in invocation) connectForSessions() (*gorm.DB, error) {
	db, err := in.connect()
	if err == nil && db.Name() == "sqlite" && in.lockTable == "" {
		return nil, usageError("SQLite has no sessions to list, end or lock with; pass -lock-table if the application uses applock.LockTable")
	}
	return db, err
}
