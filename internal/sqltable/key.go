package sqltable

import (
	"context"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/gormx"
)

// uniqueKeySQL counts the keys that are unique on one column alone. Each takes the schema, which
// may be empty, the table and the column.
var uniqueKeySQL = map[string]string{
	"sqlserver": `SELECT COUNT(*) FROM sys.indexes i
JOIN sys.index_columns k ON k.object_id = i.object_id AND k.index_id = i.index_id AND k.key_ordinal = 1
JOIN sys.columns c ON c.object_id = k.object_id AND c.column_id = k.column_id
WHERE i.object_id = OBJECT_ID(CASE WHEN @p1 = N'' THEN @p2 ELSE @p1 + N'.' + @p2 END) AND c.name = @p3
AND i.is_unique = 1 AND i.has_filter = 0 AND i.is_disabled = 0
AND NOT EXISTS (SELECT 1 FROM sys.index_columns o WHERE o.object_id = i.object_id AND o.index_id = i.index_id AND o.key_ordinal > 1)`,
	"postgres": `SELECT COUNT(*) FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = i.indkey[0]
WHERE i.indrelid = to_regclass(concat(quote_ident(NULLIF($1::text, '')) || '.', quote_ident($2))) AND a.attname = $3
AND i.indisunique AND i.indisvalid AND i.indnkeyatts = 1 AND i.indpred IS NULL`,
	"mysql": `SELECT COUNT(*) FROM (SELECT 1 FROM information_schema.statistics
WHERE table_schema = COALESCE(NULLIF(?, ''), DATABASE()) AND table_name = ? AND non_unique = 0
GROUP BY index_name HAVING COUNT(*) = 1 AND MAX(column_name) = ? AND MAX(sub_part) IS NULL) k`,
	"sqlite": `WITH t (db, name) AS (SELECT COALESCE(NULLIF(?, ''), 'main'), ?)
SELECT COUNT(*) FROM t, pragma_index_list(t.name, t.db) i
WHERE i."unique" AND NOT i.partial AND (SELECT group_concat(c.name) FROM pragma_index_info(i.name, t.db) c) = ?`,
}

// HasUniqueKey reports whether a primary key or unique index is on that column alone. GORM's
// migrators do not tell that from part of a longer key, and dbresolver may send them to a replica.
func HasUniqueKey(ctx context.Context, conn gorm.ConnPool, dialect, schema, table, column string) (bool, error) {
	conn, _ = gormx.Unwrap(conn) // PrepareStmt's QueryRowContext loses its error
	var keys int
	err := conn.QueryRowContext(ctx, uniqueKeySQL[dialect], schema, table, column).Scan(&keys)
	return keys > 0, err
}
