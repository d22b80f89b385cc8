package once

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// purgeBatch keeps a batch under SQL Server's lock escalation and every engine's limit on parameters.
const purgeBatch = 500

// Purge deletes the records in [DefaultTable] that are older than olderThan. A purged operation can
// run again. See [Table.Purge].
func Purge(db *gorm.DB, olderThan time.Duration) (deleted int64, err error) {
	return DefaultTable.Purge(db, olderThan)
}

// Purge deletes the records of operations that began more than olderThan ago, by the
// database's clock and rounded up to a second. A purged operation runs again, so keep records
// for longer than any client retries.
//
// It deletes 500 records a transaction. On an error, deleted counts the batches that committed.
func (t Table) Purge(db *gorm.DB, olderThan time.Duration) (deleted int64, err error) {
	s, err := t.open(db)
	if err != nil {
		return 0, err
	}
	if olderThan <= 0 {
		return 0, fmt.Errorf("%w: Purge needs a positive age, not %s", applock.ErrInvalid, olderThan)
	}
	seconds := int64(min(math.Ceil(olderThan.Seconds()), math.MaxInt32))
	for {
		var removed int64
		err := s.maintain(db, "purge", func(s store) (err error) {
			removed, err = s.removeBatch(seconds)
			return err
		})
		if err != nil {
			return deleted, err
		}
		if deleted += removed; removed < purgeBatch {
			return deleted, nil
		}
	}
}

// removeBatch finds keys and then deletes by key, as a DELETE over the range would lock
// its way into the records of running operations.
func (s store) removeBatch(seconds int64) (int64, error) {
	fill := strings.NewReplacer("{cutoff}", s.cutoff, "{batch}", strconv.Itoa(purgeBatch),
		"{keys}", strings.Repeat("?, ", purgeBatch-1)+"?", "{rows}", strings.Repeat("(?), ", purgeBatch-1)+"(?)")
	keys, err := sqltable.Column[[]byte](s.ctx(), s.Conn, fill.Replace(s.expired), seconds)
	if err != nil || len(keys) == 0 {
		return 0, err
	}
	// Always a whole batch: one statement text, and so one cached plan.
	args := make([]any, purgeBatch, purgeBatch+1)
	for i := range args {
		args[i] = keys[min(i, len(keys)-1)]
	}
	return s.Exec(s.ctx(), fill.Replace(s.remove), append(args, seconds)...)
}
