// Package applock is a GORM plugin that gives one business operation to one worker
// at a time, across processes, using the database's own lock manager. SQL Server's
// sp_getapplock defines the behaviour; PostgreSQL, MySQL, MariaDB and SQLite follow it.
//
// Register the plugin with db.Use([New]()), and call [Check] at start-up. Then, to:
//
//   - lock around a function, use [WithAppLock], [WithAppLocks] or [WithRecordLock];
//   - lock a use case whose repositories take only a context, use [Run] and [JoinContext];
//   - lock one statement, use the [Lock] scope;
//   - lock every write to a model, declare its [Template] names;
//   - skip busy work, or share it out, use [TryWithAppLock], [Slots] or [WithFreeLocks];
//   - hold a lock across transactions, use [WithSessionLock] or [LockSession];
//   - elect a leader, use [Lead] and [Fence];
//   - act after the commit, use [AfterCommit];
//   - lock on a cluster, or hold session locks on SQLite, use [LockTable];
//   - find a holder and end it, use [Inspect] and [Terminate].
//
// Package applockhttp locks requests, package once runs an operation or a scheduled job one time,
// and package outbox sends messages after a commit.
//
// Locks are taken at the start of the transaction, in byte order of their names, and
// last until the outermost commit or rollback. Protected code never runs without
// them. A lock stops only code that requests the same name, so keep your constraints
// and state checks. Lock before you read: a lock cannot protect an earlier read.
package applock
