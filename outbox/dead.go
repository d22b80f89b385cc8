package outbox

import (
	"database/sql"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// DeadLetter is a message that failed [MaxAttempts] times. It holds back the later messages of
// its Key until it is given to [Requeue] or [Discard].
type DeadLetter struct {
	Message
	// Added is when it was added or, for one of [AddAfter], when its delay ended.
	Added    time.Time
	Attempts int
	// LastError is the first 1,000 bytes of the last failure.
	LastError string
}

const isDead = "delivered_at = 0 AND due_at IS NULL"

// DeadLetters calls [Table.DeadLetters] on [DefaultTable].
func DeadLetters(db *gorm.DB, limit int) ([]DeadLetter, error) {
	return DefaultTable.DeadLetters(db, limit)
}

// DeadLetters returns up to limit dead letters, oldest first.
func (t Table) DeadLetters(db *gorm.DB, limit int) ([]DeadLetter, error) {
	s, err := t.onSource(db)
	if err != nil {
		return nil, err
	}
	if limit < 1 {
		return nil, fmt.Errorf("%w: the limit of dead letters is %d, and must be at least 1", applock.ErrInvalid, limit)
	}
	letters, err := selectAll(db.Statement.Context, s, func(l *DeadLetter) []any {
		return []any{&l.ID, &l.Topic, &l.Key, &l.Payload, (*unixMilli)(&l.Added), &l.Attempts, &l.LastError}
	}, s.read+"SELECT id, topic, msg_key, payload, created_at, attempts, COALESCE(last_error, '') FROM {table}"+s.committed+
		" WHERE "+isDead+" ORDER BY created_at, seq"+s.limit, limit)
	if err != nil {
		return nil, fmt.Errorf("outbox: list the dead letters of %s: %w", t, err)
	}
	return letters, nil
}

// unixMilli scans a stored time.
type unixMilli time.Time

func (t *unixMilli) Scan(value any) error {
	var ms sql.NullInt64
	err := ms.Scan(value)
	*t = unixMilli(time.UnixMilli(ms.Int64))
	return err
}

// Requeue calls [Table.Requeue] on [DefaultTable].
func Requeue(db *gorm.DB, ids ...string) (int64, error) { return DefaultTable.Requeue(db, ids...) }

// Requeue makes dead letters due, with their IDs, their places in the order, and no attempts
// counted. It ignores an ID that is not a dead letter's, and returns how many it changed.
func (t Table) Requeue(db *gorm.DB, ids ...string) (int64, error) {
	return t.changeDead(db, ids, func(s *store, seqs string) string {
		return s.updateOf("attempts = 0, due_at = {now}", "seq IN "+seqs)
	})
}

// Discard calls [Table.Discard] on [DefaultTable].
func Discard(db *gorm.DB, ids ...string) (int64, error) { return DefaultTable.Discard(db, ids...) }

// Discard deletes dead letters, so that their keys go on without them. It ignores an ID that
// is not a dead letter's, and returns how many it deleted.
func (t Table) Discard(db *gorm.DB, ids ...string) (int64, error) {
	return t.changeDead(db, ids, func(s *store, seqs string) string { return s.remove(seqs) })
}

func (t Table) changeDead(db *gorm.DB, ids []string, statement func(s *store, seqs string) string) (total int64, err error) {
	s, err := t.onSource(db)
	if err != nil {
		return 0, err
	}
	var stored [][]byte
	for _, id := range ids {
		if checkText("ID", id, maxID) == nil {
			stored = append(stored, []byte(id))
		}
	}
	for chunk := range slices.Chunk(stored, batchSize) {
		marks, args := list(chunk)
		n, err := s.changeFound(db.Statement.Context, "id IN "+marks+" AND "+isDead, args, func(seqs string) string {
			// The + 0 keeps the statement off the other index, where it could meet uncommitted rows.
			return statement(s, seqs) + " AND delivered_at + 0 = 0 AND due_at IS NULL"
		})
		if total += n; err != nil {
			return total, fmt.Errorf("outbox: change the dead letters of %s: %w", t, err)
		}
	}
	return total, nil
}
