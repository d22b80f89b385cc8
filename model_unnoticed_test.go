package applock_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

func TestReportsLookupLocksNoRow(t *testing.T) {
	each(t, func(w *world) {
		w.createItems()
		// Each evaluation picks the next row.
		require.NoError(w, w.rival.Exec("CREATE SEQUENCE turns").Error)
		const next = "id = (SELECT id FROM items WHERE id = (SELECT nextval('turns')) FOR UPDATE SKIP LOCKED)"
		db, events := w.recordedPool(applock.ReportOnly())
		w.wroteRows(1, w.begin(db).Model(&item{}).Where(next).Update("amount", 0))
		assert.NoError(w, w.onlyReport(events).Err)
		var free []int
		require.NoError(w, w.rival.Raw("SELECT id FROM items FOR UPDATE SKIP LOCKED").Scan(&free).Error)
		assert.Len(w, free, 3)
	}, testdb.Postgres)
}

// tracer is a GORM logger that passes each statement on.
type tracer struct {
	logger.Interface
	see func(statement string)
}

func (l tracer) Trace(_ context.Context, _ time.Time, describe func() (string, int64), _ error) {
	statement, _ := describe()
	l.see(statement)
}

// With no spare connection, MySQL's look-up ends in a rollback to its savepoint.
func TestLookupUndoesNoWriteOfAnotherGoroutine(t *testing.T) {
	each(t, func(w *world) {
		w.createItems()
		for name, db := range map[string]*gorm.DB{"reporting": w.pool(applock.ReportOnly(), applock.Observe(&recorder{})), "locking": w.pool()} {
			require.NoError(w, w.rival.Exec("UPDATE boxes SET name = ''").Error)
			building, saved := make(chan struct{}), make(chan struct{})
			var other <-chan error
			db = db.Session(&gorm.Session{Logger: tracer{logger.Discard, func(statement string) {
				if strings.HasPrefix(statement, "SAVEPOINT applock_lookup") {
					close(saved)
					// The other write must not end now. Give it the time to.
					for deadline := time.Now().Add(4 * brief); len(other) == 0 && time.Now().Before(deadline); {
						time.Sleep(time.Millisecond)
					}
				}
			}}})
			sqlDB(w, db).SetMaxOpenConns(1)
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
				other = start(func() error {
					return tx.Model(&box{ID: 1}).Update("name", builtValue(func() {
						close(building)
						<-saved
					})).Error
				})
				<-building
				require.NoError(w, tx.Model(&item{}).Where("id = 1").Update("amount", 0).Error)
				return <-other
			}))
			assert.Equal(w, 1, w.countWhere(&box{}, "name = '1'"), name)
		}
	}, testdb.MySQL)
}

func TestGoroutinesShareATransactionFromItsFirstStatement(t *testing.T) {
	each(t, func(w *world) {
		w.createItems()
		for name, db := range map[string]*gorm.DB{"reporting": w.pool(applock.ReportOnly(), applock.Observe(&recorder{})), "locking": w.pool()} {
			sqlDB(w, db).SetMaxOpenConns(1)
			for round := 100; round < 130; round++ {
				require.NoError(w, w.failOnStall(db).Transaction(func(tx *gorm.DB) error {
					inParallel(4, func(n int) {
						if n%2 == 0 {
							w.wroteRows(1, tx.Exec("UPDATE items SET amount = ? WHERE id = ?", round, 1+n))
						} else {
							w.wroteRows(1, tx.Model(&item{ID: 1 + n}).Update("amount", round))
						}
					})
					return nil
				}), name)
				require.Equal(w, 4, w.countWhere(&item{}, "amount = ?", round), name)
			}
		}
	}, rowLockers...)
}

// On PostgreSQL an upsert that meets a new row is rolled back to a savepoint.
func TestRepeatedUpsertLosesNoOtherWrite(t *testing.T) {
	each(t, func(w *world) {
		w.createItems()
		require.NoError(w, w.rival.Migrator().CreateTable(&subscriber{}))
		err := w.db.Transaction(func(tx *gorm.DB) error {
			meanwhile := builtValue(sync.OnceFunc(func() {
				w.wroteRows(1, tx.Exec("UPDATE boxes SET name = 'written' WHERE id = 1"))
				w.wroteRows(1, w.rival.Exec("INSERT INTO subscribers (id, email) VALUES (50, 'a')"))
			}))
			upsert := clause.OnConflict{Columns: []clause.Column{{Name: "email"}}, UpdateAll: true}
			return tx.Model(&subscriber{}).Clauses(upsert).Create(map[string]any{"email": "a", "visits": meanwhile}).Error
		})
		assert.ErrorIs(w, err, applock.ErrStaleSnapshot)
		assert.Zero(w, w.countWhere(&subscriber{}, "visits = 1"))
	}, testdb.Postgres)
}
