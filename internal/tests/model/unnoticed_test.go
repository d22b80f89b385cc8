package model_test

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestReportsLookupLocksNoRow(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		// Each evaluation picks the next row.
		require.NoError(w, w.Rival.Exec("CREATE SEQUENCE turns").Error)
		const next = "id = (SELECT id FROM items WHERE id = (SELECT nextval('turns')) FOR UPDATE SKIP LOCKED)"
		db, events := recordedPool(w, applock.ReportOnly())
		wroteRows(w, 1, w.Begin(db).Model(&item{}).Where(next).Update("amount", 0))
		assert.NoError(w, onlyReport(w, events).Err)
		var free []int
		require.NoError(w, w.Rival.Raw("SELECT id FROM items FOR UPDATE SKIP LOCKED").Scan(&free).Error)
		assert.Len(w, free, 3)
	}, testdb.Postgres)
}

func TestReportsLookupKeepsQuotedTextThatReadsLikeARowLock(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		w.Seed()
		db, events := recordedPool(w, applock.ReportOnly())
		wroteRows(w, 1, db.Model(&world.Line{}).Where("id = 3 AND 'due for update' = ?", "due for update").Update("amount", 0))
		assert.Equal(w, "invoice:2", reportedNames(onlyReport(w, events)))
	})
}

// With no spare connection, MySQL's look-up ends in a rollback to its savepoint.
func TestLookupUndoesNoWriteOfAnotherGoroutine(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		for name, db := range map[string]*gorm.DB{"reporting": w.Pool(applock.ReportOnly(), applock.Observe(&world.Recorder{})), "locking": w.Pool()} {
			require.NoError(w, w.Rival.Exec("UPDATE boxes SET name = ''").Error)
			building, saved := make(chan struct{}), make(chan struct{})
			var other <-chan error
			db = db.Session(&gorm.Session{Logger: world.AfterStatement("^SAVEPOINT applock_lookup", func() {
				close(saved)
				// The other write must not end now. Give it the time to.
				for deadline := time.Now().Add(4 * world.Brief); len(other) == 0 && time.Now().Before(deadline); {
					time.Sleep(time.Millisecond)
				}
			})})
			world.SQLDB(w, db).SetMaxOpenConns(1)
			require.NoError(w, db.Transaction(func(tx *gorm.DB) error {
				other = world.Start(func() error {
					return tx.Model(&box{ID: 1}).Update("name", builtValue(func() {
						close(building)
						<-saved
					})).Error
				})
				<-building
				require.NoError(w, tx.Model(&item{}).Where("id = 1").Update("amount", 0).Error)
				return <-other
			}))
			assert.Equal(w, 1, countWhere(w, &box{}, "name = '1'"), name)
		}
	}, testdb.MySQL)
}

func TestGoroutinesShareATransactionFromItsFirstStatement(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		for name, db := range map[string]*gorm.DB{"reporting": w.Pool(applock.ReportOnly(), applock.Observe(&world.Recorder{})), "locking": w.Pool()} {
			world.SQLDB(w, db).SetMaxOpenConns(1)
			for round := 100; round < 130; round++ {
				require.NoError(w, failOnStall(w, db).Transaction(func(tx *gorm.DB) error {
					world.InParallel(4, func(n int) {
						if n%2 == 0 {
							wroteRows(w, 1, tx.Exec("UPDATE items SET amount = ? WHERE id = ?", round, 1+n))
						} else {
							wroteRows(w, 1, tx.Model(&item{ID: 1 + n}).Update("amount", round))
						}
					})
					return nil
				}), name)
				require.Equal(w, 4, countWhere(w, &item{}, "amount = ?", round), name)
			}
		}
	}, rowLockers...)
}

// On PostgreSQL an upsert that meets a new row is rolled back to a savepoint.
func TestRepeatedUpsertLosesNoOtherWrite(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		require.NoError(w, w.Rival.Migrator().CreateTable(&subscriber{}))
		err := w.DB.Transaction(func(tx *gorm.DB) error {
			meanwhile := builtValue(sync.OnceFunc(func() {
				wroteRows(w, 1, tx.Exec("UPDATE boxes SET name = 'written' WHERE id = 1"))
				wroteRows(w, 1, w.Rival.Exec("INSERT INTO subscribers (id, email) VALUES (50, 'a')"))
			}))
			upsert := clause.OnConflict{Columns: []clause.Column{{Name: "email"}}, UpdateAll: true}
			return tx.Model(&subscriber{}).Clauses(upsert).Create(map[string]any{"email": "a", "visits": meanwhile}).Error
		})
		assert.ErrorIs(w, err, applock.ErrStaleSnapshot)
		assert.Zero(w, countWhere(w, &subscriber{}, "visits = 1"))
	}, testdb.Postgres)
}
