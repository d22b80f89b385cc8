package postgres

import (
	"errors"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
)

func (*Engine) Classify(err error) engine.Fault {
	switch sqlState(err) {
	case "55P03", "40P01":
		return engine.Transient
	case "40001":
		return engine.Stale
	case "22012":
		return engine.Fenced
	default:
		return engine.Other
	}
}

func (*Engine) CommitRefused(err error) bool {
	state := sqlState(err)
	if state == "" {
		// pgx's and lib/pq's words for a transaction that had already failed.
		return strings.Contains(err.Error(), "commit unexpectedly resulted in rollback") || strings.Contains(err.Error(), "operation in a failed transaction")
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
