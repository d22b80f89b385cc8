// Package applock is a GORM plugin that gives one business operation to one worker
// at a time, across processes, using the database's own lock manager. SQL Server's
// sp_getapplock defines the behaviour; PostgreSQL, MySQL, MariaDB and SQLite follow it.
//
// Register the plugin with db.Use([New]()), and call [Check] at start-up.
//
// Locks are taken at the start of the transaction, in byte order of their names, and
// last until the outermost commit or rollback. Protected code never starts or commits
// without them. A lock stops only code that requests the same name, so keep your
// constraints and state checks. Lock before you read: a lock cannot protect an
// earlier read.
//
// # Lock an operation
//
//   - around a function: [WithAppLock] or [WithAppLocks], with a name from [Name];
//   - in your own transaction: [Acquire];
//   - when repositories take only a context: [Run], with [JoinContext] or [BindContext];
//   - one statement: the [Lock] scope;
//   - every write of a model: its [Template] names, which [ReportOnly] tries out first;
//   - a record that you read, change and save: [WithRecordLock], or [LockInBatches] for many;
//   - each request: package [github.com/gorm-applock/applock/applockhttp]. The modules in contrib
//     adapt it to gin and echo, and do the same for gRPC.
//
// # Share work among workers
//
//   - skip busy work: [TryWithAppLock];
//   - allow at most n at once: [Slots];
//   - claim items from a list: [WithFreeLocks];
//   - hold a lock across transactions: [WithSessionLock] or [LockSession], with [Fence];
//   - elect a leader: [Lead];
//   - run a cron job once per tick: [github.com/gorm-applock/applock/once.Tick].
//
// # Do it once, and only after the commit
//
//   - apply a repeated request once: package [github.com/gorm-applock/applock/once], or
//     [github.com/gorm-applock/applock/once/oncehttp] for the Idempotency-Key header;
//   - charge a card or send mail: package [github.com/gorm-applock/applock/outbox];
//   - drop a cache entry: [AfterCommit].
//
// # Run it in production
//
//   - handle a busy lock: [Timeout], [Retry] and [Error];
//   - save the locks' round trips: [Connector];
//   - lock on a cluster, or hold session locks on SQLite: [LockTable] or [SingleWriter];
//   - get metrics, traces and logs: [Observe], with [github.com/gorm-applock/applock/otelapplock]
//     or [github.com/gorm-applock/applock/slogapplock];
//   - find a holder and end it: [Inspect] and [Terminate], or the command cmd/applock;
//   - test your locks: package [github.com/gorm-applock/applock/applocktest], and the analyzer
//     cmd/applockvet.
package applock
