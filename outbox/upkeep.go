package outbox

import (
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// Stats describes the committed messages that have not been delivered.
type Stats struct {
	// Pending counts those that are not dead letters, even if they are being delivered, delayed or blocked.
	Pending int64
	// Dead counts the dead letters.
	Dead int64
	// Age is that of the oldest pending message by the database's clock, or 0 if there is none. A
	// delayed message's age starts when its delay ends, and the messages behind it are ignored.
	Age time.Duration
}

// Backlog counts the pending messages and dead letters of [DefaultTable], and returns the age of
// the oldest pending one. See [Table.Backlog].
func Backlog(db *gorm.DB) (Stats, error) { return DefaultTable.Backlog(db) }

// Backlog counts the pending messages and dead letters, and returns the age of the oldest pending
// one. It reads every undelivered row.
func (t Table) Backlog(db *gorm.DB) (Stats, error) {
	s, err := t.onSource(db)
	if err != nil {
		return Stats{}, err
	}
	undelivered := "COUNT(*)"
	if s.undelivered != "" {
		undelivered = "(" + s.undelivered + ")"
	}
	// The 0 is a parameter because SQL Server's settings would outlast a statement with none.
	// The age of a key is that of its first pending message, as the others wait out its delay too.
	query := s.read + "SELECT " + undelivered + `, COUNT(*) - COUNT(due_at), COALESCE({now} - (
	SELECT MIN(m.created_at) FROM (
		SELECT MIN(seq) AS seq FROM {table}` + s.committed + ` WHERE delivered_at = 0 AND due_at IS NOT NULL
		GROUP BY msg_key, CASE WHEN msg_key = ` + s.noKey + ` THEN seq END
	) h JOIN {table} m` + s.committed + ` ON m.seq = h.seq
), ?)
FROM {table}` + s.committed + " WHERE delivered_at = 0"
	rows, err := sqltable.Select(db.Statement.Context, s.Conn, func(r *[3]int64) []any { return []any{&r[0], &r[1], &r[2]} }, query, 0)
	if err != nil {
		return Stats{}, fmt.Errorf("outbox: measure the backlog of %s: %w", t, err)
	}
	r := rows[0]
	return Stats{Pending: max(r[0]-r[1], 0), Dead: r[1], Age: time.Duration(max(r[2], 0)) * time.Millisecond}, nil
}

// Purge deletes the messages of [DefaultTable] that were delivered at least olderThan ago, and
// returns how many. See [Table.Purge].
func Purge(db *gorm.DB, olderThan time.Duration) (int64, error) {
	return DefaultTable.Purge(db, olderThan)
}

// Purge deletes the messages that were delivered at least olderThan ago, in short batches. It
// returns how many it deleted, also with an error.
func (t Table) Purge(db *gorm.DB, olderThan time.Duration) (total int64, err error) {
	s, err := t.onSource(db)
	if err != nil {
		return 0, err
	}
	if olderThan < 0 {
		return 0, fmt.Errorf("%w: the age to purge is %v, and must not be negative", applock.ErrInvalid, olderThan)
	}
	condition := "delivered_at > 0 AND delivered_at <= {now} - ? ORDER BY delivered_at" + s.limit
	for {
		n, err := s.changeFound(db.Statement.Context, condition, []any{olderThan.Milliseconds(), maxClaim}, s.remove)
		if total += n; err != nil {
			return total, fmt.Errorf("outbox: purge %s: %w", t, err)
		}
		// A short batch is the last, or another Purge is at work and will finish.
		if n < maxClaim {
			return total, nil
		}
	}
}
