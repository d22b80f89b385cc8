package applock

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// LockInfo is one holder or waiter of a name, from [Inspect]. A field is zero if the database does not report it.
type LockInfo struct {
	// Resource is the name or, if the server shows only a hash and the name is not known, the Key.
	Resource string
	// Mode is the one that the database uses, which may be stronger than the one requested.
	Mode Mode
	// Granted is true for a holder and false for a waiter.
	Granted bool
	// Owner is "Transaction" or "Session". PostgreSQL and MySQL do not tell.
	Owner string
	// Local marks an entry from this process's own records, which need no privilege. If
	// it has reached the server, the server's entry for it is listed too.
	Local bool
	// SessionID is SQL Server's spid, PostgreSQL's backend pid or MySQL's connection id. A lease has none.
	SessionID int64
	// Host is the client's machine, and Program its application name.
	Host    string
	Program string
	// Age is that of the transaction or, for a local entry, of the hold or the wait. Session locks
	// that share a connection may all show the time since it took its first.
	Age time.Duration
	// Inexact marks an entry that may be for another name: SQL Server shows only 32
	// characters, a waiter for several names may be held up by any of them, and SQLite has one lock.
	Inexact bool
	// Key is the lock as the server shows it. Entries with the same Key compete for one lock. A
	// local entry has none.
	Key string
	// Token lets [Terminate] tell this hold or wait from the session's later ones. It has no
	// format to rely on.
	Token string
}

// Inspect lists the holders and waiters of each resource, holders first, under the plugin's
// default principal (see [InspectAs]). With no resources it lists every application lock of the database,
// also those of other programs and principals, in order of Resource. On PostgreSQL and MySQL it
// can read a name only if this pool uses it, or its caller has used [Announce].
//
// With [LockTable] it lists every lease with its name, Host and Program, but only this pool's
// transactions and waiters.
//
// If the server cannot be asked, or a grant or setting is missing, it returns what it could
// learn together with an error that says so.
//
// A [Slots] holder is listed under its slot's name. Inspect gives a silent server 5 s.
func Inspect(db *gorm.DB, resources ...string) ([]LockInfo, error) {
	return inspect(db, resources, nil)
}

// InspectAs is [Inspect] for names that are locked under another [Principal] than the plugin's default.
func InspectAs(db *gorm.DB, principal string, resources ...string) ([]LockInfo, error) {
	return inspect(db, resources, []Option{Principal(principal)})
}

func inspect(db *gorm.DB, resources []string, opts []Option) ([]LockInfo, error) {
	c, err := newCall(db, resources, opts, callKind{})
	if err != nil {
		return nil, err
	}
	// The pool may be full of the very holders that are being looked for.
	ctx, cancel := context.WithTimeout(c.Ctx, lock.CleanupTimeout)
	defer cancel()
	list := c.inspectNamed
	if len(c.Locks) == 0 {
		list = c.inspectAll
	}
	infos, err := list(ctx)
	slices.SortStableFunc(infos, func(a, b LockInfo) int {
		return cmp.Or(cmp.Compare(a.Resource, b.Resource), holdersThenOldest(a, b))
	})
	if err != nil {
		err = fmt.Errorf("applock: inspect: %w", err)
	}
	return infos, err
}

func (c call) inspectNamed(ctx context.Context) (infos []LockInfo, firstErr error) {
	for _, l := range c.Locks {
		infos = append(infos, lockInfos(l.Name, c.Inspect(l.Key), true)...)
		sessions, err := c.Engine.Inspect(ctx, c.On(c.Source), l.Key)
		infos, firstErr = append(infos, lockInfos(l.Name, sessions, false)...), cmp.Or(firstErr, err)
	}
	return infos, firstErr
}

func (c call) inspectAll(ctx context.Context) (infos []LockInfo, err error) {
	known := c.Keys()
	for _, key := range known {
		infos = append(infos, lockInfos(key.Name, c.Inspect(key), true)...)
	}
	sessions, err := c.Engine.InspectAll(ctx, c.On(c.Source), known)
	return append(infos, lockInfos("", sessions, false)...), err
}

func lockInfos(resource string, sessions []engine.SessionInfo, local bool) (infos []LockInfo) {
	for _, s := range sessions {
		infos = append(infos, LockInfo{Resource: cmp.Or(resource, s.Name, s.Key), Mode: Mode(s.Mode), Granted: s.Granted, Owner: s.Owner, Local: local,
			SessionID: s.ID, Host: s.Host, Program: s.Program, Age: s.Age, Inexact: s.Inexact, Key: s.Key, Token: s.Token})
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
