package engine

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// lockFirst takes the first locks of a transaction that the plugin has just begun, so that its
// snapshot comes after the grant at any level.
func (p *postgres) lockFirst(ctx context.Context, c Conn, r Request) (Answer, error) {
	r.AllowStale = false
	byDefault := r.Isolation == sql.LevelDefault
	if r.Isolation < sql.LevelRepeatableRead && (!byDefault || !p.snapshotByDefault.Load()) {
		answer, err := p.lockTransaction(ctx, c, r)
		if !errors.Is(answer.Cause, lock.ErrStaleSnapshot) {
			return answer, err
		}
	}
	answer, needed, err := p.lockAndRestart(ctx, c, r)
	if byDefault && answer.Granted() {
		p.snapshotByDefault.Store(needed)
	}
	return answer, err
}

// lockAndRestart waits in one transaction, whose snapshot is then too old, and moves the locks to
// the next, in one message. Session locks carry them over the commit. A transaction stays open
// throughout, so a pooler keeps the session. It also reports whether the level needed this.
func (p *postgres) lockAndRestart(ctx context.Context, c Conn, r Request) (_ Answer, needed bool, _ error) {
	keys, shared, _ := p.arrays(r.Locks)
	forEach := func(function, condition string) string {
		return fmt.Sprintf("SELECT count(CASE WHEN shared THEN %s_shared(key) IS NULL ELSE %[1]s(key) IS NULL END) "+
			"FROM unnest('{%s}'::bigint[], '{%s}'::boolean[]) AS k(key, shared) WHERE %s; ", function, keys, shared, condition)
	}
	const granted = pgLastAnswer + " IN (1, 2)"
	// The answer's index, which a grant does not use, says whether the level fixes the snapshot.
	const selectAnswer = "SELECT generate_series(1, " + pgLastAnswer + " + 8 * (" + granted + " AND " + pgSnapshotIsFixed + ")::int)"
	r.AllowStale = true
	code, err := c.Exec(ctx, pgAnnounce(c, r)+p.lockBlock(r, false)+forEach("pg_advisory_lock", granted)+"COMMIT AND CHAIN; "+pgAnnounce(c, r)+
		forEach("pg_advisory_xact_lock", granted)+forEach("pg_advisory_unlock", granted)+selectAnswer)
	if err == nil {
		answer, err := pgAnswer(code)
		return answer, code > pgAnswers, err
	}
	// A rollback would leave the session locks, and hand them to a pooler's next client. If this
	// fails too the connection is gone, and a pooler closes a session that is in a transaction.
	cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	for {
		_, unlockErr := c.Exec(cleanup, "ROLLBACK AND CHAIN; SET LOCAL statement_timeout = 0; "+forEach("pg_advisory_unlock", "true"))
		if unlockErr == nil {
			answer, err := pgFailure(r, err)
			return answer, false, err
		} else if sqlState(unlockErr) != pgQueryCanceled {
			return Answer{}, false, err
		}
	}
}
