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
// from being pushed into the list, where it would be evaluated for all. On a server that is refused, or
// in another place than was assumed, it returns rows without locking. So that no setting can make a row
// pass for a grant, each says whether the session has its name.
const mysqlLockFree = "SELECT " + mysqlPlace + ", i, %[1]s, IS_USED_LOCK(name) <=> CONNECTION_ID() FROM (%[2]s LIMIT %[3]d) AS candidates " +
	"WHERE IF(wanted AND %[4]s AND %[1]s IS NULL, GET_LOCK(name, 0), 1) LIMIT %[5]d"

func (m *Engine) lockFree(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	var taken []lock.Lock
	var refusal sql.NullInt64
	var allHeld bool
	err := m.inPlace(ctx, c, func(at place, actual *placeID) error {
		list := make([]string, len(r.Locks))
		for i, l := range r.Locks {
			// GET_LOCK counts, and a name is released once.
			list[i] = fmt.Sprintf("SELECT %d AS i, '%s' AS name, %t AS wanted", i, Name(at.database, l.Key), !r.Holds(l.Key))
		}
		taken, refusal, allHeld = nil, sql.NullInt64{}, true
		query := fmt.Sprintf(mysqlLockFree, at.refusal(r.SingleWriter), strings.Join(list, " UNION ALL "), len(list), at.condition(), r.Limit)
		return c.Query(ctx, query, nil, func(rows *sql.Rows) error {
			var i int
			var held bool
			err := rows.Scan(&actual.database, &actual.id, &i, &refusal, &held)
			taken, allHeld = append(taken, r.Locks[i]), allHeld && held
			return err
		})
	})
	switch {
	case err != nil:
		return engine.Answer{}, err
	case refusal.Valid && len(taken) > 0:
		return engine.Answer{Code: engine.Invalid, Cause: refusals[refusal.Int64]}, nil
	case !allHeld:
		return engine.Answer{}, engine.ErrNoCode
	}
	return engine.Took(taken), nil
}
