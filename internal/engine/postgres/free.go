package postgres

import (
	"context"
	"database/sql"
	"fmt"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// pgLockFree tries one key in each step of the recursion, which fixes the order and stops at the
// limit. Its first row is for no key; the others have the positions of those that it took.
const pgLockFree = `WITH RECURSIVE walk(tried, taken) AS (
	SELECT 0, 0
	UNION ALL
	SELECT tried + 1, taken + pg_try_advisory_xact_lock%s(($1::bigint[])[tried + 1])::int FROM walk
	WHERE tried < $2::int AND taken < $3::int AND NOT ` + pgDemoted + ` AND ($4::boolean OR NOT ` + pgSnapshotIsFixed + `)
)
SELECT min(tried), ` + pgDemoted + `, ` + pgSnapshotIsFixed + `, %s FROM walk GROUP BY taken ORDER BY taken`

// pgAnnounceTaken picks the entries of the keys that were taken from $5, adds $6, and drops an entry that the limit cuts.
const pgAnnounceTaken = `substring(left(concat(string_agg((string_to_array($5::text, ' '))[min(tried)], '') OVER (), $6::text), 63) FROM '^.*[}]')`

func (p *Engine) lockFree(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	keys, _ := p.arrays(r.Locks)
	var taken []lock.Lock
	var standby, snapshotIsFixed bool
	args := []any{"{" + keys + "}", len(r.Locks), r.Limit, r.AllowStale || r.Unused}
	announce := "NULL"
	if r.Announce {
		entries := make([]string, len(r.Locks))
		for i, l := range r.Locks {
			entries[i] = pgAnnouncement(l.Key)
		}
		args = append(args, strings.Join(entries, " "), pgAnnouncements(c.Shown.Names))
		announce = pgSetAnnounced(pgAnnounceTaken)
	}
	err := c.Query(ctx, fmt.Sprintf(pgLockFree, p.sharedSuffix(r.Locks[0]), announce), args, func(rows *sql.Rows) error {
		var position int
		err := rows.Scan(&position, &standby, &snapshotIsFixed, new(sql.NullString))
		if position > 0 {
			taken = append(taken, r.Locks[position-1])
		}
		return err
	})
	switch {
	case err != nil:
		return engine.Answer{}, err
	case standby:
		return engine.OnReplica, nil
	case snapshotIsFixed && !r.Unused && !r.AllowStale:
		return pgAnswer(pgStale)
	case snapshotIsFixed && !r.AllowStale && len(taken) > 0:
		// The last holder may have committed between this statement's snapshot and its try.
		r.Locks = taken
		if answer, _, err := p.lockAndRestart(ctx, c, r); err != nil || !answer.Granted() {
			return answer, err
		}
	}
	return engine.Took(taken), nil
}
