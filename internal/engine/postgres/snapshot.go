package postgres

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// lockFirst takes the first locks of a transaction that the plugin has just begun, so that its
// snapshot comes after the grant at any level.
func (p *Engine) lockFirst(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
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
func (p *Engine) lockAndRestart(ctx context.Context, c engine.Conn, r engine.Request) (_ engine.Answer, needed bool, _ error) {
	keys, shared := p.arrays(r.Locks)
	forEach := func(function, condition string) string {
		return fmt.Sprintf("SELECT count(CASE WHEN shared THEN %s_shared(key) IS NULL ELSE %[1]s(key) IS NULL END) "+
			"FROM unnest('{%s}'::bigint[], '{%s}'::boolean[]) AS k(key, shared) WHERE %s; ", function, keys, shared, condition)
	}
	const granted = pgLastAnswer + " IN (1, 2)"
	// The answer's index, which a grant does not use, says whether the level fixes the snapshot.
	const selectAnswer = "SELECT generate_series(1, " + pgLastAnswer + " + 8 * (" + granted + " AND " + pgSnapshotIsFixed + ")::int)"
	r.AllowStale = true
	answered := false
	defer func() {
		if !answered { // the logger panicked
			pgUnlockAfterFailure(ctx, c, forEach("pg_advisory_unlock", "true"))
		}
	}()
	code, err := c.Exec(ctx, pgAnnounce(c, r)+p.lockBlock(r, false)+forEach("pg_advisory_lock", granted)+"COMMIT AND CHAIN; "+pgAnnounce(c, r)+
		forEach("pg_advisory_xact_lock", granted)+forEach("pg_advisory_unlock", granted)+selectAnswer)
	answered = true
	if err == nil {
		answer, err := pgAnswer(code)
		return answer, code > pgAnswers, err
	}
	if !pgUnlockAfterFailure(ctx, c, forEach("pg_advisory_unlock", "true")) {
		return engine.Answer{}, false, err
	}
	answer, err := pgFailure(r, err)
	return answer, false, err
}

// pgUnlockAfterFailure runs unlock in a new transaction, or else ends the session. A rollback alone
// would leave the session locks, and hand them to a pooler's next client.
func pgUnlockAfterFailure(ctx context.Context, c engine.Conn, unlock string) (unlocked bool) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	const restart = "ROLLBACK AND CHAIN; SET LOCAL statement_timeout = 0; "
	_, err := c.Exec(ctx, restart+unlock)
	for sqlState(err) == pgQueryCanceled { // a cancellation that was meant for the request
		_, err = c.Exec(ctx, restart+unlock)
	}
	if err != nil {
		_, _ = c.Exec(ctx, restart+"SELECT pg_terminate_backend(pg_backend_pid())")
	}
	return err == nil
}
