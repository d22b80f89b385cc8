package sqltable

// dialect is what every table needs to know about an engine.
type dialect struct {
	// quotes are the two characters around a name.
	quotes string
	// parameter comes before a parameter's number. It is empty if the driver takes ?.
	parameter string
	// declares is set if a statement with parameters goes through execDeclared.
	declares bool
	// autocommit selects whether the session commits each statement, if that is a setting.
	autocommit string
	// exists gives a row if the table exists. It takes the schema, which may be empty, and the name.
	exists string
	// uniqueKeys counts the keys that are unique on one column alone. It also takes the column.
	uniqueKeys string
	// limitWait has DDL wait at most 2 s for open transactions, until restoreWait.
	limitWait, restoreWait string
}

func (d *dialect) quote(name string) string { return d.quotes[:1] + name + d.quotes[1:] }

const (
	sqlServerTable = `OBJECT_ID(CASE WHEN @p1 = N'' THEN @p2 ELSE @p1 + N'.' + @p2 END, N'U')`
	postgresTable  = `to_regclass(concat(quote_ident(NULLIF(?::text, '')) || '.', quote_ident(?)))`
	mysqlTable     = `table_schema = COALESCE(NULLIF(?, ''), DATABASE()) AND table_name = ?`
)

var dialects = map[string]*dialect{
	"sqlserver": {
		quotes:    "[]",
		parameter: "@p",
		declares:  true,
		exists:    `SELECT 1 WHERE ` + sqlServerTable + ` IS NOT NULL`,
		uniqueKeys: `SELECT COUNT(*) FROM sys.indexes i
JOIN sys.index_columns k ON k.object_id = i.object_id AND k.index_id = i.index_id AND k.key_ordinal = 1
JOIN sys.columns c ON c.object_id = k.object_id AND c.column_id = k.column_id
WHERE i.object_id = ` + sqlServerTable + ` AND c.name = @p3 AND i.is_unique = 1 AND i.has_filter = 0 AND i.is_disabled = 0
AND NOT EXISTS (SELECT 1 FROM sys.index_columns o WHERE o.object_id = i.object_id AND o.index_id = i.index_id AND o.key_ordinal > 1)`,
		limitWait:   "SET LOCK_TIMEOUT 2000",
		restoreWait: "SET LOCK_TIMEOUT -1",
	},
	"postgres": {
		quotes:    `""`,
		parameter: "$",
		exists:    `SELECT 1 WHERE ` + postgresTable + ` IS NOT NULL`,
		uniqueKeys: `SELECT COUNT(*) FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[0]
WHERE i.indrelid = ` + postgresTable + ` AND a.attname = ? AND i.indisunique AND i.indisvalid AND i.indnkeyatts = 1 AND i.indpred IS NULL`,
		limitWait: "SET LOCAL lock_timeout = '2s'",
	},
	"mysql": {
		quotes:     "``",
		autocommit: "SELECT @@autocommit",
		exists:     `SELECT 1 FROM information_schema.tables WHERE ` + mysqlTable,
		uniqueKeys: `SELECT COUNT(*) FROM (SELECT 1 FROM information_schema.statistics WHERE ` + mysqlTable + ` AND non_unique = 0
GROUP BY index_name HAVING COUNT(*) = 1 AND MAX(column_name) = ? AND MAX(sub_part) IS NULL) k`,
		limitWait:   "SET @applock_wait = @@SESSION.lock_wait_timeout, SESSION lock_wait_timeout = 2",
		restoreWait: "SET SESSION lock_wait_timeout = @applock_wait, @applock_wait = NULL",
	},
	"sqlite": {
		quotes: `""`,
		exists: `SELECT 1 FROM {schema}sqlite_master WHERE ? IS NOT NULL AND type = 'table' AND name = ?`,
		uniqueKeys: `WITH t (db, name) AS (SELECT COALESCE(NULLIF(?, ''), 'main'), ?)
SELECT COUNT(*) FROM t, pragma_index_list(t.name, t.db) i
WHERE i."unique" AND NOT i.partial AND (SELECT group_concat(c.name) FROM pragma_index_info(i.name, t.db) c) = ?`,
	},
}
