package applock

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/table"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/session"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// LockTable on [New] keeps locks as rows of a table instead of in one server's memory. They then
// hold across the nodes of a cluster and behind any pooler, and SQLite gets session locks. table is
// "name" or "schema.name"; "" is applock_locks. Create it with [MigrateLocks]. On SQL Server db.Use
// returns [ErrUnsupported].
//
// On a cluster that decides conflicts at commit, such as Galera, two functions may run under one name,
// but only one commits. The other gets [ErrDeadlock], which [Retry] repeats.
//
// Every mode is exclusive. A session lock is a lease of five times its [Heartbeat], which holds no
// connection. Its holder stops after four without a renewal.
//
// Rows and the server's locks do not exclude each other: see [KeepServerLocks].
//
// Add the schema if connections differ in search_path, as two tables do not exclude each other. Set
// Heartbeat so that three of them outlast a restart of the server. Leases and tokens survive a
// crash or a failover only if commits do. The clocks of a cluster's nodes must agree within a
// heartbeat, and not jump by more. Further limits:
//
//   - On Galera, the holder of a session lock that reads from several nodes needs wsrep_sync_wait.
//   - On MySQL, DDL commits, so DDL or COMMIT under a transaction's lock is ErrUnsupported, as is a
//     lock after DDL. Use [WithSessionLock].
//   - InnoDB frees no row early. A transaction that goes on after a refusal may keep other names of
//     that request until it ends. After the rollback of a name's first use, its next holder may
//     hold up other new names.
//   - MySQL, unlike MariaDB, waits a second or more for each busy name, even in a try, [Slots] or
//     [WithFreeLocks]. A request that overruns its [Timeout] by that fails, and rolls its transaction
//     back. A lock costs three round trips, or five in a transaction that you began.
//   - On SQLite, a write transaction that lasts three heartbeats can end every lease with
//     [ErrLockLost]. An open transaction that asks for a leased name is refused at once.
//
// The table's format never changes. A name's row has the key id: the first 32 hexadecimal digits of
// the SHA-256 of the principal, a zero byte and the name. For "invoice:481" under "public" that is
// 9e7d4de1745be2c6b6e28a1cfcaa4dc8. The rows of its lease and its fence have "l" and "p" before
// that key.
func LockTable(table string) Option {
	return pluginSetting("LockTable", func(c *config) { c.plugin.locker.Pools.Table.Name = lockTableName(table) })
}

func lockTableName(name string) string { return cmp.Or(name, table.DefaultName) }

// KeepServerLocks on [New], with [LockTable], takes the server's lock before each row, and so excludes
// processes that use either kind. To change kinds in a running service, deploy it to all processes in
// between. If that step is skipped, old and new processes hold a name at once, and nothing reports it.
func KeepServerLocks() Option {
	return pluginSetting("KeepServerLocks", func(c *config) { c.plugin.locker.Pools.Table.KeepServerLocks = true })
}

// MigrateLocks creates the table of db's [LockTable] if it is missing, and checks its columns and its key.
// Without that option the table is applock_locks. It is safe to repeat, and to run from several
// processes at once. If the table exists it needs no right to run DDL.
func MigrateLocks(db *gorm.DB) error {
	p, err := pluginOf(db)
	if err != nil {
		return err
	}
	source, err := sqltable.Source(db)
	if err != nil {
		return err
	} else if gormx.InTransaction(source) {
		return fmt.Errorf("%w: MigrateLocks cannot run in a transaction", ErrInvalid)
	}
	name := lockTableName(p.locker.Pools.Table.Name)
	if err := table.Migrate(source, name); err != nil {
		return fmt.Errorf("applock: migrate table %s: %w", name, err)
	}
	return nil
}

// LockTableDDL returns the SQL that [MigrateLocks] runs, as text for a migration file. dialect is
// "postgres", "mysql" or "sqlite", and name is as for [LockTable].
func LockTableDDL(dialect, name string) (string, error) {
	return table.Script(dialect, lockTableName(name))
}

// PurgeLocks deletes the rows of names that are free and were last locked at least olderThan ago, to the
// second, and returns how many. It is safe at any time, and waits for no holder.
func PurgeLocks(db *gorm.DB, olderThan time.Duration) (purged int64, err error) {
	c, err := newCall(db, nil, nil, callKind{})
	switch {
	case err != nil:
		return 0, err
	case c.Engine.Leases() == nil:
		return 0, fmt.Errorf("%w: PurgeLocks needs a plugin with LockTable", ErrInvalid)
	case olderThan < 0:
		return 0, fmt.Errorf("%w: PurgeLocks(%s) is negative", ErrInvalid, olderThan)
	case c.Joined != nil:
		return 0, fmt.Errorf("%w: PurgeLocks cannot run in a transaction", ErrInvalid)
	case db.DryRun:
		return 0, nil
	}
	err = c.onConnection(c.Ctx, func(conn engine.Conn) (err error) {
		purged, err = c.Engine.Leases().Purge(c.Ctx, conn, olderThan)
		return err
	})
	if err != nil {
		err = fmt.Errorf("applock: purge: %w", err)
	}
	return purged, err
}

// onConnection calls use with the caller's own connection, or else one of the pool.
func (c call) onConnection(ctx context.Context, use func(engine.Conn) error) error {
	if conn, pinned := c.Source.(*sql.Conn); pinned {
		return use(c.On(conn))
	} else if err := session.Check(c.Route); err != nil {
		return err
	}
	return c.Borrow(ctx, use)
}

// Token returns a number that grows with each new holder of the innermost session lock of ctx. Send it
// with a write to another system, which can then refuse a lower one from a holder that has been deposed.
// With [Slots], each slot has its own numbers. It returns false without [LockTable], or if ctx has no session lock.
func Token(ctx context.Context) (int64, bool) { return session.Token(ctx) }
