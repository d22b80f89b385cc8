package table

import (
	"context"
	"fmt"
	"strings"
	"time"
)

// With the database's one write lock, no statement here waits.
var sqliteDialect = &dialect{
	words: strings.NewReplacer("{now}", "CAST((julianday('now') - 2440587.5) * 86400000000 AS integer)", "{seconds}", "CAST(strftime('%s', 'now') AS integer)",
		"{key}", "", "{delete}", "DELETE FROM {table}",
		"{skip}", "", "{writable}", "1"),
	key: "text", text: "text", options: " WITHOUT ROWID",
	begin: []string{"BEGIN"},
	upsert: func(ctx context.Context, s *statements, u upsert) (outcome, error) {
		rows := each(u.ids, func(id string) string { return fmt.Sprintf("('%s', %d, {seconds})", id, s.stamp) })
		_, err := s.run(ctx, "INSERT INTO {table} (id, holder, used_at) VALUES "+strings.Join(rows, ",")+" ON CONFLICT (id) DO UPDATE SET "+
			u.changes("", s.stamp, "abs(CASE WHEN %s THEN -9223372036854775807 - 1 ELSE 0 END)"))
		if err != nil {
			return s.outcomeOf(err), err
		}
		return written, nil
	},
	within: func(ctx context.Context, s *statements, _ time.Duration, statement string) (int64, error) {
		return s.run(ctx, statement)
	},
	outcomeOf: func(err error) outcome {
		for words, o := range map[string]outcome{"integer overflow": leased, "is locked": busy, "readonly database": readOnly,
			"no such table": unusable, "no such column": unusable, "has no column": unusable, "ON CONFLICT clause does not match": unusable} {
			if strings.Contains(err.Error(), words) {
				return o
			}
		}
		return failed
	},
}
