package mysql

import (
	"context"
	"database/sql"
	"fmt"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// mysqlLockFree scans the candidates, and stops at the limit. The inner LIMIT keeps the condition
// from being pushed into the list, where it would be evaluated for all. On a replica, or in another
// database than was assumed, it returns rows without locking. So that no setting can make a row pass
// for a grant, each says whether the session has its name.
const mysqlLockFree = "SELECT i, " + mysqlDatabase + ", " + mysqlWritable + ", IS_USED_LOCK(name) <=> CONNECTION_ID() FROM (%s LIMIT %d) AS candidates " +
	"WHERE IF(wanted AND %s AND " + mysqlWritable + ", GET_LOCK(name, 0), 1) LIMIT %d"

func (m *Engine) lockFree(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	for assumed := m.lastDatabase(); ; {
		list := make([]string, len(r.Locks))
		for i, l := range r.Locks {
			// GET_LOCK counts, and a name is released once.
			list[i] = fmt.Sprintf("SELECT %d AS i, '%s' AS name, %t AS wanted", i, Name(assumed, l.Key), !r.Holds(l.Key))
		}
		var taken []lock.Lock
		actual, writable, allHeld := assumed, true, true
		query := fmt.Sprintf(mysqlLockFree, strings.Join(list, " UNION ALL "), len(list), mysqlDatabaseIs(assumed), r.Limit)
		err := c.Query(ctx, query, nil, func(rows *sql.Rows) error {
			var i int
			var held bool
			err := rows.Scan(&i, &actual, &writable, &held)
			taken, allHeld = append(taken, r.Locks[i]), allHeld && held
			return err
		})
		switch {
		case err != nil:
			return engine.Answer{}, err
		case !writable:
			return engine.OnReplica, nil
		case actual == assumed && !allHeld:
			return engine.Answer{}, engine.ErrNoCode
		case actual == assumed:
			return engine.Took(taken), nil
		}
		assumed = actual
		m.database.Store(&actual)
	}
}
