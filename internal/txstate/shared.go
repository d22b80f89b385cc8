package txstate

import (
	"context"
	"database/sql"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// A context goes to other goroutines more readily than a *gorm.DB does. So a transaction that
// travels in one also waits for their open rows, and keeps one's savepoint from undoing another's writes.

// sharing counts the rows that are open.
type sharing struct {
	rows int
	// closed is signalled when there are none.
	closed chan struct{}
	// readers takes the count's place on an embedded engine, where rows need no waiting for. It has
	// the goroutine of each.
	readers []string
}

// Share is called before the transaction is put in a context.
func (r *Record) Share() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sharing == nil {
		r.sharing = &sharing{closed: make(chan struct{}, 1)}
	}
}

// SetAsking says whether a request for locks is under way.
func (r *Record) SetAsking(asking bool) {
	r.mu.Lock()
	r.asking = asking
	r.mu.Unlock()
	if asking {
		r.noteUse() // the request may need no statement
	}
}

// noteUse notes that this goroutine does something that a rollback to a savepoint may undo. Even a
// query can write, or take a lock. Outside a context, a goroutine that neither locks nor nests counts
// as part of the nested call that is running, as in GORM.
func (r *Record) noteUse() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.savepoints.marks) == 0 || !r.followsGoroutines() {
		return
	}
	id := GoroutineID()
	if r.sharing == nil && !r.asking && !slices.ContainsFunc(r.savepoints.marks, func(m mark) bool { return m.goroutine == id }) {
		return
	}
	for i, m := range r.savepoints.marks {
		r.savepoints.marks[i].overrun = m.overrun || m.goroutine != "" && m.goroutine != id
	}
}

func (r *Record) followsGoroutines() bool { return r.sharing != nil || r.holder != nil }

// GoroutineID reads the first line of a stack trace. Code inside a nested db.Transaction may use the
// same context as code beside it, so nothing else tells the two apart.
func GoroutineID() string {
	var line [32]byte
	runtime.Stack(line[:], false)
	id, _, _ := strings.Cut(strings.TrimPrefix(string(line[:]), "goroutine "), " ")
	return id
}

// failureOf returns what gives the error of rows later. Only their own goroutine may ask them, so
// another has the server asked.
func (r *Record) failureOf(rows *sql.Rows) func() error {
	r.mu.Lock()
	shared := r.sharing != nil
	r.mu.Unlock()
	if !shared {
		return rows.Err
	}
	owner := GoroutineID()
	return func() error {
		if GoroutineID() != owner {
			return errRowUnseen
		}
		return rows.Err()
	}
}

var errRowsOpen = fmt.Errorf("%w: the context's transaction has had rows open for %s, and its connection can run one statement at a time; "+
	"close them first, or read under applock.Detach", lock.ErrUnsupported, lock.CleanupTimeout)

// awaitRows returns when no rows are open. The caller has the turn.
func (r *Record) awaitRows() error {
	var limit <-chan time.Time
	for {
		r.mu.Lock()
		s := r.sharing
		free := s == nil || s.rows == 0
		r.mu.Unlock()
		if free {
			return nil
		} else if limit == nil {
			limit = time.After(lock.CleanupTimeout)
		}
		select {
		case <-s.closed:
		case <-limit:
			return errRowsOpen
		}
	}
}

// shareQuery returns the context for a query.
func (r *Record) shareQuery(ctx context.Context) context.Context {
	r.mu.Lock()
	shared, embedded := r.sharing != nil, r.rules.Embedded
	r.mu.Unlock()
	switch {
	case !shared:
		return ctx
	case embedded:
		id := GoroutineID()
		return gormx.WatchRows(ctx, func(change int) { r.countReader(id, change) })
	default:
		return gormx.WatchRows(ctx, r.countRows)
	}
}

func (r *Record) countReader(id string, change int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.sharing
	if change > 0 {
		s.readers = append(s.readers, id)
		return
	}
	i := slices.Index(s.readers, id)
	s.readers = slices.Delete(s.readers, i, i+1)
}

// noteReaders is called at the start of a turn. An embedded engine runs a query as its rows are read,
// so a savepoint that is set now can come before the writes of a query that was sent earlier.
func (r *Record) noteReaders() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.sharing; s != nil {
		r.savepoints.othersRows = slices.ContainsFunc(s.readers, func(id string) bool { return id != GoroutineID() })
	}
}

func (r *Record) countRows(change int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sharing.rows += change
	select {
	case r.sharing.closed <- struct{}{}:
	default:
	}
}
