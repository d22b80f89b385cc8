package engine

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

func (*postgres) Inspect(ctx context.Context, c Conn, key lock.Key) ([]SessionInfo, error) {
	query := `SELECT coalesce(l.pid, 0), l.mode = 'ShareLock', l.granted,
	coalesce(a.client_hostname, host(a.client_addr), ''), coalesce(a.application_name, ''),
	coalesce(1e6 * extract(epoch FROM clock_timestamp() - a.xact_start), 0)::bigint,
	coalesce(a.query = '<insufficient privilege>', false)
FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid
WHERE ` + pgLocksOn(postgresKey(key)) + ` AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
ORDER BY a.query_start`
	var sessions []SessionInfo
	var missingGrant error
	err := c.Query(ctx, query, nil, func(rows *sql.Rows) error {
		var s SessionInfo
		var shared, hidden bool
		err := rows.Scan(&s.ID, &shared, &s.Granted, &s.Host, &s.Program, &s.Age, &hidden)
		s.Age *= time.Microsecond
		if shared {
			s.Mode = lock.Shared
		}
		if hidden {
			missingGrant = errors.New("seeing the host and age of other roles' sessions needs GRANT pg_read_all_stats")
		}
		sessions = append(sessions, s)
		return err
	})
	if err != nil {
		return nil, err
	}
	return sessions, missingGrant
}
