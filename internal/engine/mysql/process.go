package mysql

import (
	"context"
	"database/sql"
	"fmt"
	"regexp"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// mysqlProcess is what the server tells of a session.
type mysqlProcess struct {
	host, database string
	// statement changes with each statement. It is empty if that cannot be promised.
	statement string
	// age is that of the session's locks or transaction or, if neither shows, of its last statement.
	age time.Duration
	// since is when its session locks began, or 0, and now the time of the list, in Unix milliseconds.
	since, now int64
	// asking are the locks in the statement, if that is waiting for one.
	asking    []string
	announced []lock.Key
}

var (
	// Each server runs one of the comments. MySQL does not number statements, so their second must
	// do, once it is over.
	mysqlProcessList = `SELECT ID, HOST, IFNULL(DB, ''), /*M! QUERY_ID, ROUND(TIME_MS) */ /*!50700 IF(TIME > 0, UNIX_TIMESTAMP() - TIME, ''), 1000 * TIME */,
	IF(STATE = 'User lock', IFNULL(INFO, ''), ''), ` + mysqlNow + `, ` + mysqlReadSince + ` FROM information_schema.PROCESSLIST`
	mysqlTransactionList = `SELECT trx_mysql_thread_id,
	TIMESTAMPDIFF(SECOND, trx_started, CONVERT_TZ(NOW(), @@session.time_zone, 'SYSTEM')) FROM information_schema.INNODB_TRX`
)

var mysqlGetLock = regexp.MustCompile(`(?i)GET_LOCK\('([\w.:/-]{1,64})'`)

// mysqlProcesses lists the sessions by id. Without the grant that its error then names, they are
// only the user's own.
func mysqlProcesses(ctx context.Context, c engine.Conn) (map[int64]mysqlProcess, error) {
	processes := map[int64]mysqlProcess{}
	err := c.Query(ctx, mysqlProcessList, nil, func(rows *sql.Rows) error {
		var id int64
		var p mysqlProcess
		var waiting string
		err := rows.Scan(&id, &p.host, &p.database, &p.statement, &p.age, &waiting, &p.now, &p.since)
		p.age, p.announced = p.age*time.Millisecond, mysqlReadAnnouncements(waiting)
		if p.since != 0 {
			p.age = max(p.age, time.Duration(p.now-p.since)*time.Millisecond)
		}
		for _, match := range mysqlGetLock.FindAllStringSubmatch(waiting, -1) {
			p.asking = append(p.asking, match[1])
		}
		processes[id] = p
		return err
	})
	if err != nil {
		return nil, err
	}
	err = c.Query(ctx, mysqlTransactionList, nil, func(rows *sql.Rows) error {
		var id, seconds int64
		err := rows.Scan(&id, &seconds)
		if p, listed := processes[id]; listed {
			p.age = max(p.age, time.Duration(seconds)*time.Second)
			processes[id] = p
		}
		return err
	})
	if mysqlNumber(err) == mysqlAccessDenied {
		err = engine.IncompleteError{Err: fmt.Errorf("seeing other users' sessions, and the age of transactions, needs GRANT PROCESS: %w", err)}
	}
	return processes, err
}
