package postgres

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

func (*Engine) Classify(err error) engine.Fault {
	switch sqlState(err) {
	case "55P03", "40P01":
		return engine.Transient
	case "40001":
		return engine.Stale
	case "22012":
		return engine.Fenced
	case "25P02":
		return engine.Aborted
	}
	if err != nil && commitOfAborted(err) {
		return engine.Aborted
	}
	return engine.Other
}

func (*Engine) Deadlocked(err error) bool { return sqlState(err) == "40P01" }

// commitOfAborted knows pgx's and lib/pq's words for a transaction that had already failed.
func commitOfAborted(err error) bool {
	return strings.Contains(err.Error(), "commit unexpectedly resulted in rollback") || strings.Contains(err.Error(), "operation in a failed transaction")
}

// explainFull is for the error of a lock statement, which may be nil.
func explainFull(err error) error {
	if sqlState(err) != "53200" {
		return err
	}
	return fmt.Errorf("%w: the server's lock table, which all transactions share, is full; "+
		"lock fewer names at a time, as LockInBatches does, or raise max_locks_per_transaction: %w", lock.ErrTooManyLocks, err)
}

func (*Engine) CommitRefused(err error) bool {
	state := sqlState(err)
	if state == "" {
		return commitOfAborted(err)
	}
	// A lost connection, a shutdown or an I/O error can follow the commit.
	return !strings.Contains("08 53 57 58 XX", state[:2]) && state != "40003"
}

func sqlState(err error) string {
	var raised interface{ SQLState() string }
	if errors.As(err, &raised) && len(raised.SQLState()) == 5 {
		return raised.SQLState()
	}
	return ""
}
