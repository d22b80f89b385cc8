package table

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/postgres"
)

var postgresDialect = &dialect{
	words: strings.NewReplacer("{now}", "(extract(epoch FROM statement_timestamp()) * 1000000)::bigint",
		"{seconds}", "floor(extract(epoch FROM statement_timestamp()))::bigint", "{key}", "", "{delete}", "DELETE FROM {table}",
		"{skip}", "FOR UPDATE SKIP LOCKED", "{writable}", "true"),
	key: "varchar(40)", text: "text",
	begin:       []string{"BEGIN ISOLATION LEVEL READ COMMITTED"},
	autocommits: "true",
	leastWait:   20 * time.Millisecond, // lock_timeout also counts the wait for a table's next page
	upsert:      postgresUpsert,
	within: func(ctx context.Context, s *statements, wait time.Duration, statement string) (int64, error) {
		// The setting ends with the message, or with the transaction of which the caller has no other use.
		return s.run(ctx, fmt.Sprintf("SELECT set_config('lock_timeout', '%d', true); %s", max(wait.Milliseconds(), 1), statement))
	},
	outcomeOf: func(err error) outcome {
		return map[string]outcome{"55P03": busy, "22003": leased, "40001": stale, "40P01": deadlocked, "57014": canceled, "25006": readOnly,
			"42P01": unusable, "3F000": unusable, "42703": unusable, "42501": unusable, "42P10": unusable}[postgres.State(err)]
	},
}

// postgresLock is one message, which leaves the settings as they were. Its number of rows is 1, or 2
// if the transaction has one snapshot, or 3 if a row was also new. Pgpool-II goes by its first
// statement, whose function makes it send the transaction's later reads to the primary.
const postgresLock = `SELECT %s; SAVEPOINT applock_row;
WITH w AS (INSERT INTO {table} AS l (id, holder, used_at) SELECT id, %d, {seconds} FROM unnest('{%s}'::text[]) AS id WHERE %s
ON CONFLICT (id) DO UPDATE SET %s RETURNING writes)
SELECT set_config('applock.answer', CASE WHEN NOT ` + postgres.SnapshotIsFixed + ` THEN '1' WHEN min(writes) > 0 THEN '2' ELSE '3' END, true) FROM w;
RELEASE SAVEPOINT applock_row; SELECT %s FROM generate_series(1, current_setting('applock.answer')::int)`

func postgresUpsert(ctx context.Context, s *statements, u upsert) (outcome, error) {
	// lock_timeout starts anew for each holder in turn, so it cannot bound a longer wait.
	limits := [][2]any{{"lock_timeout", max(u.wait.Milliseconds(), 1)}}
	waits := u.wait < 0 || u.wait > s.leastWait
	if waits {
		limits = [][2]any{{"lock_timeout", 0}, {"statement_timeout", max(engine.Milliseconds(u.wait), 0)}}
	}
	set := each(limits, func(l [2]any) string {
		return fmt.Sprintf("set_config('applock.%[1]s', current_setting('%[1]s'), true), set_config('%[1]s', '%d', true)", l[0], l[1])
	})
	restore := each(limits, func(l [2]any) string {
		return fmt.Sprintf("set_config('%[1]s', current_setting('applock.%[1]s'), true)", l[0])
	})
	wanted := "true"
	if s.needsNewSnapshots {
		wanted = "NOT " + postgres.SnapshotIsFixed
	}
	start := time.Now()
	answer, err := s.run(ctx, fmt.Sprintf(postgresLock, strings.Join(set, ", "), s.stamp, strings.Join(u.ids, ","), wanted, u.changes("l.", s.stamp, overflow), strings.Join(restore, ", ")))
	switch {
	case err == nil && answer == 0:
		return failed, engine.ErrNoCode
	case err == nil && answer > 1 && s.needsNewSnapshots:
		return stale, nil
	case err == nil:
		s.unproven = s.unproven || answer > 2
		return written, nil
	}
	o := s.outcomeOf(err)
	if !s.isRefusal(s.c, o) {
		return o, err
	} else if _, err := s.run(ctx, "ROLLBACK TO SAVEPOINT applock_row; RELEASE SAVEPOINT applock_row; SELECT "+strings.Join(restore, ", ")); err != nil {
		return failed, err
	} else if o == canceled && u.wait >= 0 && waits && time.Since(start) >= u.wait {
		o = busy
	}
	return o, err
}
