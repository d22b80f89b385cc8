package txstate

import "github.com/gorm-applock/applock/internal/lock"

// snapshot follows whether the transaction's plain reads may miss what a lock's last holder committed.
type snapshot struct {
	// started is set by a statement that may have fixed the snapshot, and late by a lock after that.
	started, late bool
	// used is set by any statement, and afterWrite by a lock after that.
	used, afterWrite bool
	// rewrite makes a read current. It is nil if reads are anyway, or if the engine has not been asked.
	rewrite func(string) string
	asked   bool
}

// NoteRead notes a plain read that did not pass the wrapper.
func (r *Record) NoteRead() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.snapshot.started = true
}

// NoteNewLock has later reads made current, if the snapshot may be older than the grant.
func (r *Record) NoteNewLock() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.snapshot.late, r.snapshot.afterWrite = r.snapshot.started, r.snapshot.used
}

// prepareRead notes a statement that may read, and returns what to send for it. The caller has the turn.
func (r *Record) prepareRead(query string) (string, error) {
	r.mu.Lock()
	r.snapshot.used = true
	s, holder := r.snapshot, r.holder
	r.mu.Unlock()
	if s.started && !s.late && s.rewrite == nil || writeSQL.MatchString(query) {
		return query, nil
	}
	r.NoteRead()
	if (s.late || s.afterWrite) && !s.asked {
		rewrite, err := holder.CurrentReads(r.tx, r.level, !s.late)
		if err != nil {
			return "", err
		}
		r.mu.Lock()
		r.snapshot.rewrite, r.snapshot.asked, s.rewrite = rewrite, s.late || rewrite != nil, rewrite
		r.mu.Unlock()
	}
	if s.rewrite == nil {
		return query, nil
	}
	return s.rewrite(query), nil
}

// NoteUndoneRead notes a plain read that is rolled back to a savepoint. That leaves no snapshot if it
// was the transaction's first use of a table.
func (r *Record) NoteUndoneRead() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.snapshot.started = r.snapshot.started || r.snapshot.used
}

// explainStale is for a server that refuses to read a row that is newer than the snapshot.
func (r *Record) explainStale(err error) error {
	r.mu.Lock()
	rewrites, holder := r.snapshot.rewrite != nil, r.holder
	r.mu.Unlock()
	if rewrites && holder.IsStale(err) {
		return lock.Wrap(lock.ErrStaleSnapshot, err)
	}
	return err
}
