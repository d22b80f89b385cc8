package outbox

import (
	"database/sql"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// DeadLetter is a message that failed [MaxAttempts] times, or with a [Permanent] error. It blocks
// the later messages of its Key until you call [Requeue] or [Discard].
type DeadLetter struct {
	Message
	// Added is when the message was added or, with [AddAfter], when its delay ended.
	Added time.Time
	// Attempts is the number of failed deliveries.
	Attempts int
	// LastError is the first 1,000 bytes of the last failure.
	LastError string
}

const isDead = "delivered_at = 0 AND due_at IS NULL"

// DeadLetters returns up to limit dead letters of [DefaultTable], oldest first. See
// [Table.DeadLetters].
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
	letters, err := sqltable.Select(db.Statement.Context, s.Conn, func(l *DeadLetter) []any {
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

// Requeue makes the relays try dead letters of [DefaultTable] again, and returns how many it
// changed. See [Table.Requeue].
func Requeue(db *gorm.DB, ids ...string) (int64, error) { return DefaultTable.Requeue(db, ids...) }

// Requeue makes the relays try dead letters again. Each keeps its ID and its position in its key's
// order, and its count of attempts starts at zero. Requeue ignores an ID that is not a dead
// letter's, and returns how many it changed.
func (t Table) Requeue(db *gorm.DB, ids ...string) (int64, error) {
	return t.changeDead(db, ids, func(s *store, seqs string) string {
		return fmt.Sprintf(s.update, "attempts = 0, due_at = {now}", "seq "+seqs)
	})
}

// Discard deletes dead letters from [DefaultTable], and returns how many it deleted. See
// [Table.Discard].
func Discard(db *gorm.DB, ids ...string) (int64, error) { return DefaultTable.Discard(db, ids...) }

// Discard deletes dead letters, so that the later messages of their keys are delivered. It ignores
// an ID that is not a dead letter's, and returns how many it deleted.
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
