package applock

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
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
	if _, err := pluginOf(db); err != nil {
		return nil, err
	}
	r, err := requestFor(gormx.OnSource(db), resources, nil)
	if err != nil {
		return nil, err
	}
	if len(r.named) == 0 {
		return nil, errNoNames
	}
	// The pool may be full of the very holders that are being looked for.
	ctx, cancel := context.WithTimeout(r.ctx, cleanupTimeout)
	defer cancel()
	var infos []LockInfo
	var serverErr error
	for _, l := range r.named {
		found := r.inspectLocal(l.Key)
		sessions, err := r.engine.Inspect(ctx, r.on(r.source), l.Key)
		if err != nil && serverErr == nil {
			serverErr = fmt.Errorf("applock: inspect: %w", err)
		}
		for _, s := range sessions {
			found = append(found, LockInfo{Resource: l.Name, Mode: Mode(s.Mode), Granted: s.Granted, Owner: s.Owner,
				SessionID: s.ID, Host: s.Host, Program: s.Program, Age: s.Age, Inexact: s.Inexact})
		}
		slices.SortStableFunc(found, func(a, b LockInfo) int {
			if a.Granted != b.Granted && a.Granted {
				return -1
			} else if a.Granted != b.Granted {
				return 1
			}
			return cmp.Compare(b.Age, a.Age)
		})
		infos = append(infos, found...)
	}
	return infos, serverErr
}

func (r *request) inspectLocal(key lock.Key) []LockInfo {
	var infos []LockInfo
	for owner, known := range r.plugin.holders.Range {
		h, _ := known.(*holder)
		if t, ok := known.(*transaction); ok && gormx.CheckTx(owner.(gorm.Tx)) == nil {
			h = &t.holder
		}
		if h != nil && h.pool == r.pool {
			infos = append(infos, h.inspect(key)...)
		}
	}
	for _, w := range r.queue.Waiters(key) {
		infos = append(infos, LockInfo{Resource: key.Name, Mode: Mode(w.Mode), Local: true, Age: time.Since(w.Since), Inexact: r.traits.Serial})
	}
	return infos
}

func (h *holder) inspect(key lock.Key) []LockInfo {
	h.mu.Lock()
	defer h.mu.Unlock()
	var infos []LockInfo
	add := func(mode lock.Mode, granted bool, since time.Time, inexact bool) {
		info := LockInfo{Resource: key.Name, Mode: Mode(h.pool.engine.Effective(mode)), Granted: granted,
			Owner: "Transaction", Local: true, Age: time.Since(since), Inexact: inexact}
		if h.session {
			info.Owner = "Session"
		}
		infos = append(infos, info)
	}
	serial := h.pool.traits.Serial
	if g, held := h.grants[key]; h.id != 0 && (held || serial) {
		add(g.mode, true, h.since, !held)
	}
	if i := slices.IndexFunc(h.asking, func(l lock.Lock) bool { return l.Key == key }); i >= 0 {
		add(h.asking[i].Mode, false, h.asked, len(h.asking) > 1)
	}
	return infos
}
