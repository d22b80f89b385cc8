// Package applock is a GORM plugin that gives one business operation to one worker
// at a time, across processes, using the database's own lock manager. SQL Server's
// sp_getapplock defines the behaviour; PostgreSQL, MySQL, MariaDB and SQLite follow it.
//
// Register the plugin with db.Use([New]()), then lock in one of three ways:
//
//   - around a function, with [WithAppLock], [WithAppLocks] or [WithRecordLock];
//   - for one statement, with the [Lock] scope;
//   - for every write to a model, by declaring its [Template] names.
//
// Locks are taken at the start of the transaction, in byte order of their names, and
// last until the outermost commit or rollback. Protected code never runs without
// them. A lock stops only code that requests the same name, so keep your constraints
// and state checks. Lock before you read: a lock cannot protect an earlier read.
package applock
