package applock

import (
	"database/sql/driver"

	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine/dialect"
	"github.com/gorm-applock/applock/internal/txstate"
)

// Connector wraps a driver's connector, for sql.OpenDB. It is optional, and the plugin must still
// be registered. It does two things.
//
// A transaction that the plugin begins sends BEGIN and its locks in one message, and on MySQL and
// MariaDB also COMMIT and their release, so free locks cost no round trip. That takes pgx or
// go-sql-driver/mysql, and on MySQL multiStatements=true in the DSN. Give it the driver's own
// connector, and put any other wrapper around the result.
//
// If sql.OpenDB gets the result itself, the plugin sees the end of the transactions that you begin,
// on every engine. [AfterCommit] then works in them, [EventEnd] comes at once, and on MySQL the
// plugin leaves GORM's ConnPool as it is.
//
// Statements, errors and sql.DB.Driver stay the driver's. Inside sql.Conn.Raw, use [DriverConn].
//
// With dbresolver, open each source this way. No round trip is saved if another GORM plugin has
// wrapped the ConnPool, nor in these cases:
//
//   - PostgreSQL: with lib/pq, [Slots] or [WithFreeLocks], or behind Pgpool-II. To detect that, a pool
//     sends SHOW pool_version once, which otherwise leaves one error in the server's log.
//   - MySQL and MariaDB: with [LockTable], on Galera or Group Replication, with
//     completion_type=RELEASE, or behind a proxy that would send the transaction's reads elsewhere.
//     A pool finds that out before its first lock, with empty transactions.
//
// GORM's postgres driver does not configure a pool that it did not open. In place of its
// PreferSimpleProtocol, set pgx's DefaultQueryExecMode. To read timestamp columns in a time zone,
// register a pgtype.TimestampCodec in stdlib.OptionAfterConnect.
func Connector(c driver.Connector) driver.Connector { return txstate.Connector(c, dialect.MayRollBack) }

// DriverConn returns the driver's own connection for the argument of sql.Conn.Raw's function,
// whether or not the pool was opened with [Connector]. It also looks inside another wrapper, such as
// otelsql's, that has a Raw or Unwrap method or embeds a driver.Conn.
func DriverConn(raw any) any { return connector.Unwrap(raw) }
