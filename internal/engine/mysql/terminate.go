package mysql

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// Terminate has no id of the hold to go by. It takes any of three proofs that the session has not
// moved on: it has begun no statement since the entry was listed, its session locks are older than
// the entry, or its transaction is.
func (*Engine) Terminate(ctx context.Context, c engine.Conn, s engine.SessionInfo) (bool, error) {
	const noSuchSession, notOwner = 1094, 1095
	processes, err := mysqlProcesses(ctx, c)
	p, visible := processes[s.ID]
	if !visible {
		return false, err
	}
	stands := fmt.Sprintf("(IS_USED_LOCK(CONVERT(x'%x' USING utf8mb4)) <=> %d) = %t", s.Key, s.ID, s.Granted)
	var standsNow bool
	if err := c.Row(ctx, "SELECT "+stands, &standsNow); err != nil || !standsNow || !s.Granted && !slices.Contains(p.asking, s.Key) {
		return false, err
	}
	statement, when, _ := strings.Cut(s.Token, "/")
	listed, _ := strconv.ParseInt(when, 10, 64)
	before := func(began int64) bool { return began != 0 && began <= listed }
	if (statement == "" || statement != p.statement) && !before(p.since) {
		if err != nil { // the grant to see transactions is missing
			return false, err
		} else if began, err := mysqlTransactionBegan(ctx, c, s.ID); err != nil || !before(began) {
			return false, err
		}
	}
	_, err = c.Exec(ctx, fmt.Sprintf("KILL IF(%s, %d, 0)", stands, s.ID))
	switch mysqlNumber(err) {
	case noSuchSession:
		return false, nil
	case notOwner:
		return false, fmt.Errorf("ending another user's session needs GRANT CONNECTION_ADMIN (CONNECTION ADMIN on MariaDB): %w", err)
	default:
		return err == nil, err
	}
}

// mysqlReadBegan finds itself in InnoDB's list, by a random text, only if that list is new. Start
// times are whole seconds in an unknown zone, so it compares them with that of its own transaction.
const mysqlReadBegan = `SELECT COUNT(own.trx_id) > 0, IFNULL(MAX(1000 * (UNIX_TIMESTAMP() + 1 - TIMESTAMPDIFF(SECOND, other.trx_started, own.trx_started))), 0)
FROM information_schema.INNODB_TRX own LEFT JOIN information_schema.INNODB_TRX other ON other.trx_mysql_thread_id = %d
WHERE own.trx_mysql_thread_id = CONNECTION_ID() AND LOCATE('%s', own.trx_query) > 0`

// mysqlTransactionBegan returns a Unix time in milliseconds by which the session's present
// transaction had begun, or 0. InnoDB renews its list only when nobody has read it for 0.1 s, and
// an old one may show a transaction that has ended.
func mysqlTransactionBegan(ctx context.Context, c engine.Conn, session int64) (began int64, _ error) {
	read := func() (isNew bool, _ error) {
		tx, err := gormx.Begin(ctx, c.Pool, nil)
		if err != nil {
			return false, err
		}
		defer func() { _ = tx.Rollback() }()
		own := engine.Conn{Pool: tx, Config: c.Config}
		if _, err = own.Exec(ctx, "START TRANSACTION WITH CONSISTENT SNAPSHOT"); err == nil {
			err = own.Row(ctx, fmt.Sprintf(mysqlReadBegan, session, rand.Text()), &isNew, &began)
		}
		return isNew, err
	}
	for try := range time.Duration(8) {
		select {
		case <-time.After((110 + 20*try) * time.Millisecond):
		case <-ctx.Done():
			return 0, ctx.Err()
		}
		if isNew, err := read(); isNew || err != nil {
			return began, err
		}
	}
	return 0, fmt.Errorf("%w: it may have moved on, and the server cannot tell while INNODB_TRX is read ten times a second", lock.ErrNotHeld)
}
