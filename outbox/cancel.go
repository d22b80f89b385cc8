package outbox

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/txn"
)

// neverClaimed is true of a row as Add wrote it. Every claim moves due_at, and handBack does not
// move it back. Requeue keeps last_error.
const neverClaimed = "lease IS NULL AND last_error IS NULL AND due_at = created_at"

// Cancel deletes a message of [DefaultTable] that no relay has claimed yet. See [Table.Cancel].
func Cancel(db *gorm.DB, id string) (bool, error) { return DefaultTable.Cancel(db, id) }

// Cancel deletes a message that no relay has claimed yet, such as a reminder from [AddAfter], so
// that the later messages of its key go on. It returns true only if the message never was and never
// will be given to a handler. It returns false for an unknown ID, and once a relay has claimed the
// message, even if that attempt failed or never started.
//
// If db is in a transaction, the result holds once that commits, and Cancel sees the messages that
// the transaction sees. Until it ends, the later messages of the key wait. Other keys go on, except
// before MariaDB 10.6 and MySQL 8.0, and on SQL Server without READ_COMMITTED_SNAPSHOT: there a relay
// may wait for its end.
func (t Table) Cancel(db *gorm.DB, id string) (bool, error) {
	s, err := t.open(db)
	if err != nil {
		return false, err
	}
	if id == "" || checkText("ID", id, maxID) != nil {
		return false, fmt.Errorf("%w: Cancel needs an ID of 1 to %d bytes of valid UTF-8 without NUL", applock.ErrInvalid, maxID)
	}
	if db.DryRun {
		return false, nil
	}
	canceled, err := s.cancel(id)
	switch at := t.addressOn(s.db); {
	case canceled && gormx.InTransaction(s.db):
		err = at.wakeAfterCommit(db)
	case canceled:
		at.wakeRelays()
	}
	if err != nil {
		return false, fmt.Errorf("outbox: cancel a message of %s: %w", t, err)
	}
	return canceled, nil
}

// cancel reads before it deletes. On MySQL a DELETE by ID would keep a gap or a claimed row locked
// until the caller's transaction ends.
func (s *store) cancel(id string) (bool, error) {
	if gormx.InTransaction(s.db) {
		if err := txn.RequireOpen(s.db); err != nil {
			return false, err
		}
	}
	ctx := s.db.Statement.Context
	seqs, err := s.findSeqs(ctx, "SELECT seq FROM {table} WHERE id = ? AND "+neverClaimed, []byte(id))
	if len(seqs) == 0 || err != nil {
		return false, err
	}
	among, args := s.among(seqs)
	n, err := s.Exec(ctx, s.remove(among)+" AND "+neverClaimed, args...)
	return n > 0 && err == nil, err
}
