package mysql

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// The server tells others only when a session's last statement ran, and a heartbeat resets that.
// All else that they can read with no plugin is whether a lock is taken. So the first heartbeat
// spells the time since which the connection has held locks in locks of its own: one for each bit
// that is set, and a last to say that the number is complete.
const (
	mysqlSincePrefix = "applock:since:"
	mysqlSinceBits   = 42
	// mysqlNow is the Unix time of the statement, in milliseconds.
	mysqlNow = "CAST(1000 * @@timestamp AS SIGNED)"
)

// mysqlForBits joins an expression for each bit. Its arguments are the name of that bit's lock, and the bit.
func mysqlForBits(session, format, operator string) string {
	terms := make([]string, mysqlSinceBits)
	for bit := range terms {
		terms[bit] = fmt.Sprintf(format, mysqlSinceLock(session, bit), bit)
	}
	return strings.Join(terms, operator)
}

func mysqlSinceLock(session string, bit int) string {
	return fmt.Sprintf("CONCAT('%s', %s, ':%d')", mysqlSincePrefix, session, bit)
}

// mysqlReadSince is that time for the session ID, or 0.
var mysqlReadSince = "IF(IS_USED_LOCK(" + mysqlSinceLock("ID", mysqlSinceBits) + ") IS NULL, 0, " +
	mysqlForBits("ID", "(IS_USED_LOCK(%s) IS NOT NULL) << %d", " | ") + ")"

const mysqlOwnID = "CONNECTION_ID()"

func (m *Engine) CheckSession(ctx context.Context, c engine.Conn, key lock.Key, _ time.Duration) (bool, error) {
	then := "1"
	if !c.Shown.SinceIsSet {
		since := fmt.Sprintf("(%s - %d)", mysqlNow, time.Since(c.Shown.Since).Milliseconds())
		setSince := mysqlForBits(mysqlOwnID, "IF("+since+" >> %[2]d & 1, GET_LOCK(%[1]s, 0), 0)", " + ") + " + GET_LOCK(" + mysqlSinceLock(mysqlOwnID, mysqlSinceBits) + ", 0)"
		then, c.Shown.SinceIsSet = "IFNULL("+setSince+", 0) >= 0", true // even a statement that fails may take some
	}
	held, _, err := m.checkHolder(ctx, c, key, func(string) string { return then })
	return held, err
}

// Renumber drops the time, and the next heartbeat sets the new one.
func (m *Engine) Renumber(ctx context.Context, c engine.Conn) error { return m.EndSession(ctx, c) }

func (*Engine) RestartSession(context.Context, engine.Conn, time.Duration) error { return nil }

func (*Engine) EndSession(ctx context.Context, c engine.Conn) error {
	if !c.Shown.SinceIsSet {
		return nil
	}
	_, err := c.Exec(ctx, "DO RELEASE_LOCK("+mysqlSinceLock(mysqlOwnID, mysqlSinceBits)+"), "+mysqlForBits(mysqlOwnID, "RELEASE_LOCK(%[1]s)", ", "))
	c.Shown.SinceIsSet = err != nil
	return err
}
