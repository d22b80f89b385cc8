package engine

import (
	"context"
	"fmt"

	"github.com/gorm-applock/applock/internal/lock"
)

const pgBeginSession = `BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config(name, '0', true) FROM pg_settings WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout');
`

// lockSession keeps a transaction open for as long as the lock is held. It has no
// snapshot and no id, so it holds up nothing, but it makes a pooler such as
// PgBouncer keep the session for this client alone.
func (p *postgres) lockSession(ctx context.Context, c Conn, r Request) (Answer, error) {
	answer, err := p.lockMany(ctx, c, r)
	if err == nil && !answer.Granted() {
		// A session lock can be granted just as its wait fails.
		key := postgresKey(r.Locks[0].Key)
		_, err = c.Exec(ctx, fmt.Sprintf("SELECT %s FROM %s; ROLLBACK", p.unlock(r.Locks[0]), pgOwnLocks(key)))
	}
	return answer, err
}

func (p *postgres) unlock(l lock.Lock) string {
	if p.Effective(l.Mode) == lock.Shared {
		return fmt.Sprintf("pg_advisory_unlock_shared(%d)", postgresKey(l.Key))
	}
	return fmt.Sprintf("pg_advisory_unlock(%d)", postgresKey(l.Key))
}

func (p *postgres) ReleaseSession(ctx context.Context, c Conn, l lock.Lock) (bool, error) {
	released, err := c.Exec(ctx, "SELECT WHERE "+p.unlock(l))
	if err == nil {
		_, err = c.Exec(ctx, "ROLLBACK")
	}
	return released == 1, err
}
