package applock

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
)

// LockInfo is one holder or waiter of a name. What the engine does not tell is left zero.
type LockInfo struct {
	Resource string
	// Mode is the one that the engine takes.
	Mode Mode
	// Granted is true for a holder and false for a waiter.
	Granted bool
	// Owner is "Transaction" or "Session".
	Owner string
	// Local marks an entry from this process's own records, which need no privilege. If
	// it has reached the server, the server's entry for it is listed too.
	Local bool
	// SessionID is the server's: the spid, the backend's pid or the connection id.
	SessionID int64
	Host      string
	Program   string
	// Age is that of the transaction or, for a local entry, of the hold or the wait.
	Age time.Duration
	// Inexact marks an entry that may be for another name: SQL Server shows only 32
	// characters, a waiter for several names may be held up by any of them, and SQLite has one lock.
	Inexact bool
}

// Inspect lists who holds and who awaits each resource, holders first, under the plugin's
// default principal. If the server cannot be asked, or a grant is missing, it returns what
// it could learn together with an error that says so.
func Inspect(db *gorm.DB, resources ...string) ([]LockInfo, error) {
	c, err := newCall(db, resources, nil)
	if err != nil {
		return nil, err
	}
	if len(c.Locks) == 0 {
		return nil, errNoNames
	}
	// The pool may be full of the very holders that are being looked for.
	ctx, cancel := context.WithTimeout(c.Ctx, acquire.CleanupTimeout)
	defer cancel()
	var infos []LockInfo
	var serverErr error
	for _, l := range c.Locks {
		found := lockInfos(l.Name, c.Inspect(l.Key), true)
		if server, ok := c.Engine.(engine.Inspector); ok {
			sessions, err := server.Inspect(ctx, c.On(c.Source), l.Key)
			if err != nil && serverErr == nil {
				serverErr = fmt.Errorf("applock: inspect: %w", err)
			}
			found = append(found, lockInfos(l.Name, sessions, false)...)
		}
		slices.SortStableFunc(found, holdersThenOldest)
		infos = append(infos, found...)
	}
	return infos, serverErr
}

func lockInfos(resource string, sessions []engine.SessionInfo, local bool) (infos []LockInfo) {
	for _, s := range sessions {
		infos = append(infos, LockInfo{Resource: resource, Mode: Mode(s.Mode), Granted: s.Granted, Owner: s.Owner, Local: local,
			SessionID: s.ID, Host: s.Host, Program: s.Program, Age: s.Age, Inexact: s.Inexact})
	}
	return infos
}

func holdersThenOldest(a, b LockInfo) int {
	switch {
	case a.Granted == b.Granted:
		return cmp.Compare(b.Age, a.Age)
	case a.Granted:
		return -1
	default:
		return 1
	}
}
