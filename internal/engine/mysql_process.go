package engine

import (
	"context"
	"database/sql"
	"fmt"
	"regexp"
	"time"
)

// mysqlProcess is what the server tells of a session.
type mysqlProcess struct {
	host, database string
	// statement changes with each statement, and stateAge is the time since one began or ended.
	statement string
	stateAge  time.Duration
	// transaction is the second in which the session's transaction first used a table.
	transaction    string
	transactionAge time.Duration
	// asking are the locks in the statement, if that is waiting for one.
	asking []string
}

const (
	// Each server runs one of the comments. MySQL does not number statements, so their second must do.
	mysqlProcessList = `SELECT ID, HOST, IFNULL(DB, ''), /*M! QUERY_ID, ROUND(TIME_MS) */ /*!50700 UNIX_TIMESTAMP() - TIME, 1000 * TIME */,
	IF(STATE = 'User lock', IFNULL(INFO, ''), '') FROM information_schema.PROCESSLIST`
	mysqlTransactionList = `SELECT trx_mysql_thread_id, CONCAT(trx_started),
	TIMESTAMPDIFF(SECOND, trx_started, CONVERT_TZ(NOW(), @@session.time_zone, 'SYSTEM')) FROM information_schema.INNODB_TRX`
)

var mysqlGetLock = regexp.MustCompile(`(?i)GET_LOCK\('([\w.:/-]{1,64})'`)

// mysqlProcesses lists the sessions by id. Without the grant that its error then names, they are
// only the user's own.
func mysqlProcesses(ctx context.Context, c Conn) (map[int64]mysqlProcess, error) {
	processes := map[int64]mysqlProcess{}
	err := c.Query(ctx, mysqlProcessList, nil, func(rows *sql.Rows) error {
		var id int64
		var p mysqlProcess
		var waiting string
		err := rows.Scan(&id, &p.host, &p.database, &p.statement, &p.stateAge, &waiting)
		p.stateAge *= time.Millisecond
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
		var started string
		err := rows.Scan(&id, &started, &seconds)
		if p, listed := processes[id]; listed {
			p.transaction, p.transactionAge = started, time.Duration(seconds)*time.Second
			processes[id] = p
		}
		return err
	})
	if mysqlNumber(err) == mysqlAccessDenied {
		err = IncompleteError{fmt.Errorf("seeing other users' sessions, and the age of transactions, needs GRANT PROCESS: %w", err)}
	}
	return processes, err
}
