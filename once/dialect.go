package once

import (
	"database/sql"
	"errors"
	"strings"

	"github.com/gorm-applock/applock/internal/sqltable"
)

// dialect is an engine's SQL, with the placeholders of sqltable.
type dialect struct {
	// ddlCommits says that DDL ends the open transaction.
	ddlCommits bool
	// upkeep is the level at which Migrate and Purge see current rows and lock no gaps.
	upkeep sql.IsolationLevel

	ddl []string
	// insert takes key, resource, ID and request hash, and changes nothing if the key is there.
	insert string
	// current reads a record past the transaction's snapshot, and peek without waiting for a writer.
	current, peek string
	// cutoff is the database's time, less a number of seconds.
	cutoff string
	// expired lists a batch of keys from before {cutoff}, and remove deletes the {keys}, or {rows} of them, that still are.
	expired, remove string
	// stale recognises the engine's refusal to touch a row that is newer than the snapshot.
	stale func(error) bool
}

const (
	intoTable     = `INTO {table} (op_key, resource, op_id, request_hash, created_at)`
	selectRecord  = `SELECT request_hash, result FROM {table} WHERE op_key = ?`
	selectExpired = `SELECT op_key FROM {table} WHERE created_at < {cutoff} ORDER BY created_at LIMIT {batch}`
	whereExpired  = ` WHERE op_key IN ({keys}) AND created_at < {cutoff}`
)

var dialects = map[string]*dialect{
	"sqlserver": {
		upkeep: sql.LevelReadCommitted,
		ddl: []string{`IF OBJECT_ID(N'{table}', N'U') IS NULL
BEGIN
  CREATE TABLE {table} (
    op_key binary(32) NOT NULL PRIMARY KEY,
    resource nvarchar(max) NOT NULL,
    op_id nvarchar(max) NOT NULL,
    request_hash binary(32) NOT NULL,
    result varbinary(max) NULL,
    created_at datetime2(6) NOT NULL
  )
  CREATE INDEX [{name}_created_at] ON {table} (created_at)
END`},
		// The hint reads the committed row at any level, and keeps no range lock at SERIALIZABLE.
		insert: `INSERT ` + intoTable + ` SELECT ?, ?, ?, ?, SYSUTCDATETIME()` +
			` WHERE NOT EXISTS (SELECT 1 FROM {table} WITH (READCOMMITTEDLOCK) WHERE op_key = @p1)`,
		current: `SELECT request_hash, result FROM {table} WITH (READCOMMITTEDLOCK) WHERE op_key = ?`,
		// READPAST is refused at the level that a pooled connection may have kept. The SET ends with the call.
		peek: `SET TRANSACTION ISOLATION LEVEL READ COMMITTED; ` +
			`SELECT request_hash, result FROM {table} WITH (READCOMMITTEDLOCK, READPAST) WHERE op_key = ?`,
		cutoff:  `DATEADD(second, -CAST(? AS int), SYSUTCDATETIME())`,
		expired: `SELECT TOP ({batch}) op_key FROM {table} WITH (READCOMMITTEDLOCK, READPAST, FORCESEEK) WHERE created_at < {cutoff} ORDER BY created_at`,
		// A scan would wait for the records of running operations. DATEADD leaves only the primary key to seek on.
		remove: `DELETE r FROM (VALUES {rows}) k (op_key) JOIN {table} r WITH (ROWLOCK, FORCESEEK) ON r.op_key = k.op_key` +
			` WHERE DATEADD(second, 0, r.created_at) < {cutoff}`,
		stale: func(err error) bool {
			const duplicateKey, updateConflict = 2627, 3960
			number := sqltable.ErrorNumber(err)
			return number == duplicateKey || number == updateConflict
		},
	},

	"postgres": {
		upkeep: sql.LevelReadCommitted,
		ddl: []string{`CREATE TABLE IF NOT EXISTS {table} (
  op_key bytea NOT NULL PRIMARY KEY,
  resource text NOT NULL,
  op_id text NOT NULL,
  request_hash bytea NOT NULL,
  result bytea NULL,
  created_at timestamptz NOT NULL
)`, `CREATE INDEX IF NOT EXISTS "{name}_created_at" ON {table} (created_at)`},
		// At repeatable read this fails if the row in its way is newer than the snapshot.
		insert:  `INSERT ` + intoTable + ` VALUES (?, ?, ?, ?, statement_timestamp()) ON CONFLICT (op_key) DO NOTHING`,
		current: selectRecord,
		peek:    selectRecord,
		cutoff:  `statement_timestamp() - ?::bigint * interval '1 second'`,
		expired: selectExpired,
		remove:  `DELETE FROM {table}` + whereExpired,
		stale: func(err error) bool {
			var raised interface{ SQLState() string }
			return errors.As(err, &raised) && raised.SQLState() == "40001"
		},
	},

	"mysql": {
		ddlCommits: true,
		upkeep:     sql.LevelReadCommitted,
		ddl: []string{`CREATE TABLE IF NOT EXISTS {table} (
  op_key binary(32) NOT NULL PRIMARY KEY,
  resource text NOT NULL,
  op_id text NOT NULL,
  request_hash binary(32) NOT NULL,
  result longblob NULL,
  created_at datetime(6) NOT NULL,
  INDEX ` + "`{name}_created_at`" + ` (created_at)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin`},
		// ON DUPLICATE KEY would count an untouched row as one under clientFoundRows.
		insert:  `INSERT IGNORE ` + intoTable + ` VALUES (?, ?, ?, ?, UTC_TIMESTAMP(6))`,
		current: selectRecord + ` LOCK IN SHARE MODE`,
		peek:    selectRecord,
		cutoff:  `UTC_TIMESTAMP(6) - INTERVAL ? SECOND`,
		expired: selectExpired,
		// A scan would wait for the records of running operations.
		remove: `DELETE {table} FROM {table} FORCE INDEX (PRIMARY)` + whereExpired,
		// MariaDB's "record has changed since last read", under innodb_snapshot_isolation.
		stale: func(err error) bool { return strings.HasPrefix(err.Error(), "Error 1020") },
	},

	"sqlite": {
		ddl: []string{`CREATE TABLE IF NOT EXISTS {table} (
  op_key blob NOT NULL PRIMARY KEY,
  resource text NOT NULL,
  op_id text NOT NULL,
  request_hash blob NOT NULL,
  result blob NULL,
  created_at text NOT NULL
)`, `CREATE INDEX IF NOT EXISTS {schema}"{name}_created_at" ON "{name}" (created_at)`},
		insert:  `INSERT ` + intoTable + ` VALUES (?, ?, ?, ?, strftime('%Y-%m-%d %H:%M:%f', 'now')) ON CONFLICT (op_key) DO NOTHING`,
		current: selectRecord,
		peek:    selectRecord,
		cutoff:  `strftime('%Y-%m-%d %H:%M:%f', 'now', '-' || ? || ' seconds')`,
		expired: selectExpired,
		remove:  `DELETE FROM {table}` + whereExpired,
	},
}
