package engine

import (
	"context"
	"database/sql"
	"math/bits"
	"slices"
	"strconv"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// RowReader is the part of an engine that model locks use. Columns and tables are given as SQL.
type RowReader interface {
	// Select finishes a query for a purpose.
	Select(Query, Purpose) string
	// CurrentReads is for a transaction that has read before it was granted a lock. If its plain reads
	// may miss what the last holder committed, it returns a function that rewrites a statement to read
	// current rows, and reports whether it could. level is the one that the transaction began with.
	// onlyWrote says that it has read only if one of its writes has.
	CurrentReads(ctx context.Context, c Conn, level sql.IsolationLevel, onlyWrote bool) (rewrite func(string) (string, bool), err error)

	// Fingerprint is ASCII text without commas that is the same only for the same stored value,
	// whatever the column's type or collation. Unlike the value, it is sure to survive the trip to
	// the client and back.
	Fingerprint(column string, integer bool) string
	// OneOf is the condition that the concatenation of parts is in a list of such text. Its SQL
	// takes few forms, as drivers and servers cache statements.
	OneOf(parts, list []string) clause.Expr
	// Match is the condition that the columns equal one of the rows.
	Match(table string, columns []string, rows [][]any) clause.Expr
	// MaxValues is how many values to give Match at most.
	MaxValues() int
	// AsText returns a format that selects a column as text, if the bytes of its type depend on the
	// driver's settings. For other types it returns "".
	AsText(columnType string) string
	// Columns is a query for the name, type and default of each column of a table. A default is SQL, or NULL.
	Columns(table string) (query string, args []any)
	// Deadlocked reports whether a statement was chosen as the victim of a deadlock.
	Deadlocked(err error) bool
	Upserts() UpsertFencer
}

// Query is a SELECT in parts. Table is the one whose rows are wanted, and Rest has the joins and
// conditions. Head and Tail may put an outer query around it.
type Query struct {
	Head, Table, Rest, Tail string
	// With has the common table expressions, if there are any.
	With string
	// Of is how the query refers to Table, if it has other tables.
	Of string
	// Limit, unless it is 0, applies after Tail.
	Limit int
}

// Finish ends the line after Rest, which may end in a comment.
func (q Query) Finish(locking string) string {
	text := q.With + q.Head + q.Table + q.Rest + "\n" + locking + q.Tail
	if q.Limit > 0 {
		text += " LIMIT " + strconv.Itoa(q.Limit)
	}
	return text
}

// Purpose is why rows are read.
type Purpose uint8

// The purposes.
const (
	// Plain adds nothing to the query.
	Plain Purpose = iota
	// Guess comes before the lock, and must not wait for its holder.
	Guess
	// Verify reads the committed rows under the lock, with row locks only if the engine needs them.
	Verify
	// ForUpdate and ForShare lock the rows.
	ForUpdate
	ForShare
	// ForUpsert reads the rows that an upsert may meet.
	ForUpsert
)

// Padded repeats the last of values, which must not be empty, up to a power of two or, for many, a multiple of 1,024.
func Padded[T any](values []T) []T {
	all := make([]T, min(1<<bits.Len(uint(len(values)-1)), (len(values)+1023)/1024*1024))
	for i := range all {
		all[i] = values[min(i, len(values)-1)]
	}
	return all
}

// Match puts a list of rows between before and after. A row of several values is in brackets.
func Match(before string, rows [][]any, after string) clause.Expr {
	return clause.Expr{SQL: before + " ? " + after, Vars: []any{rowList(Padded(rows))}}
}

// rowList builds its own placeholders, as GORM would take a []byte after a bracket for a list.
type rowList [][]any

func (rows rowList) Build(builder clause.Builder) {
	if stmt, ok := builder.(*gorm.Statement); ok {
		stmt.Vars = slices.Grow(stmt.Vars, len(rows)*len(rows[0]))
	}
	for i, row := range rows {
		if i > 0 {
			_ = builder.WriteByte(',')
		}
		if len(row) > 1 {
			builder.AddVar(builder, row)
		} else {
			builder.AddVar(builder, row[0])
		}
	}
}

// Tuple puts a list in brackets.
func Tuple(columns []string) string { return "(" + strings.Join(columns, ",") + ")" }

// MaxValues keeps a padded list at half of what PostgreSQL, MySQL and SQLite take, or less.
const MaxValues = 1 << 14
