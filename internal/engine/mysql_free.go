package engine

import (
	"context"
	"database/sql"
	"fmt"
	"strings"

	"github.com/gorm-applock/applock/internal/lock"
)

// mysqlLockFree scans the candidates, and stops at the limit. The inner LIMIT keeps the condition
// from being pushed into the list, where it would be evaluated for all. On a replica, or in another
// database than was assumed, it returns rows without locking.
const mysqlLockFree = "SELECT i, " + mysqlDatabase + ", " + mysqlWritable + " FROM (%s LIMIT %d) AS candidates " +
	"WHERE IF(name <> '' AND %s AND " + mysqlWritable + ", GET_LOCK(name, 0), 1) LIMIT %d"

func (m *mysql) lockFree(ctx context.Context, c Conn, r Request) (Answer, error) {
	for assumed := m.lastDatabase(); ; {
		list := make([]string, len(r.Locks))
		for i, l := range r.Locks {
			name := "" // GET_LOCK counts, and a name is released once
			if !r.Holds(l.Key) {
				name = mysqlName(assumed, l.Key)
			}
			list[i] = fmt.Sprintf("SELECT %d AS i, '%s' AS name", i, name)
		}
		var taken []lock.Lock
		actual, writable := assumed, true
		query := fmt.Sprintf(mysqlLockFree, strings.Join(list, " UNION ALL "), len(list), mysqlDatabaseIs(assumed), r.Limit)
		err := c.Query(ctx, query, nil, func(rows *sql.Rows) error {
			var i int
			err := rows.Scan(&i, &actual, &writable)
			taken = append(taken, r.Locks[i])
			return err
		})
		switch {
		case err != nil:
			return Answer{}, err
		case !writable:
			return onReplica, nil
		case actual == assumed:
			return took(taken), nil
		}
		assumed = actual
		m.database.Store(&actual)
	}
}
