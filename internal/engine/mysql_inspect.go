package engine

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/lock"
)

// mysqlInspect finds waiters by the hash in their statement, which works without
// the performance schema. One that lists several names may be waiting for another.
const mysqlInspect = `SELECT p.ID, p.ID = %[2]d, p.HOST,
	IFNULL(TIMESTAMPDIFF(SECOND, t.trx_started, CONVERT_TZ(NOW(), @@session.time_zone, 'SYSTEM')), 0),
	p.ID <> %[2]d AND p.INFO LIKE '%%GET_LOCK(%%GET_LOCK(%%'
FROM information_schema.PROCESSLIST p LEFT JOIN information_schema.INNODB_TRX t ON t.trx_mysql_thread_id = p.ID
WHERE p.ID = %[2]d OR (p.STATE = 'User lock' AND p.INFO LIKE '%%%[1]s%%')
ORDER BY p.TIME DESC`

func (m *mysql) Inspect(ctx context.Context, c Conn, key lock.Key) ([]SessionInfo, error) {
	var name string
	holder, err := m.evaluate(ctx, c, func(database string) string {
		name = mysqlName(database, key)
		return "IS_USED_LOCK('" + name + "')"
	})
	if err != nil || !holder.Valid {
		return nil, err
	}
	var sessions []SessionInfo
	err = c.Query(ctx, fmt.Sprintf(mysqlInspect, name, holder.Int64), nil, func(rows *sql.Rows) error {
		var s SessionInfo
		err := rows.Scan(&s.ID, &s.Granted, &s.Host, &s.Age, &s.Inexact)
		s.Age *= time.Second
		sessions = append(sessions, s)
		return err
	})
	if err == nil && len(sessions) == 0 {
		// The process list hides other users' sessions in silence; this table says why.
		err = c.row(ctx, "SELECT COUNT(*) FROM information_schema.INNODB_TRX", new(int64))
	}
	if mysqlNumber(err) == mysqlAccessDenied {
		err = fmt.Errorf("seeing waiters and the holder's host and age needs GRANT PROCESS: %w", err)
	}
	if err != nil {
		return []SessionInfo{{ID: holder.Int64, Granted: true}}, err
	}
	return sessions, nil
}
