package model_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// task's table has defaults that its tags lack.
type task struct {
	ID      int `gorm:"primaryKey;autoIncrement:false"`
	QueueID int
	Lane    *string
}

func (task) AppLocks() []applock.Template {
	return []applock.Template{{Name: "queue:{QueueID}"}, {Name: "lane:{Lane}"}}
}

func TestDefaultThatOnlyTheTableHasIsLocked(t *testing.T) {
	world.Each(t, func(w *world.World) {
		if w.IsMySQLItself() {
			w.Skip("MySQL does not quote a text default, which is then refused")
		}
		require.NoError(w, w.Rival.Exec("CREATE TABLE tasks (id int PRIMARY KEY, queue_id int DEFAULT 1, lane varchar(9) DEFAULT 'slow')").Error)
		log, events := newStatementLog(), &world.Recorder{}
		db := w.Configured(&gorm.Config{Logger: log}, applock.Observe(events))
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return tx.Model(&task{}).Create(values{"id": 1}).Error }))
		assert.Equal(w, []string{"lane:slow", "queue:1"}, events.Granted())

		events.Reset()
		log.takeWrites()
		require.NoError(w, db.Omit("QueueID").Create(&task{ID: 2, QueueID: 7}).Error)
		assert.Equal(w, []string{"queue:1"}, events.Granted())
		assert.NotRegexp(w, `pg_attrdef|column_default|dflt_value|default_object_id`, strings.Join(log.statements, "\n"), "the database is asked once")

		require.NoError(w, w.Rival.Exec("CREATE TABLE computed (id int PRIMARY KEY, queue_id int DEFAULT (abs(1) + 1), lane varchar(9))").Error)
		assert.ErrorIs(w, db.Table("computed").Omit("QueueID").Create(&task{ID: 1}).Error, applock.ErrUnsupported)
		assert.NoError(w, db.Table("computed").Omit("Lane").Create(&task{ID: 1}).Error)
	})
}

// device's tags do not tell the types of its columns.
type device struct {
	ID          int `gorm:"primaryKey;autoIncrement:false"`
	Owner, Rack string
	Label       string
}

func (device) AppLocks() []applock.Template {
	return []applock.Template{{Name: "a:{Owner}"}, {Name: "b:{Rack}"}, {Name: "c:{Label}"}}
}

func TestTextIsNamedAsItsColumnStoresIt(t *testing.T) {
	world.Each(t, func(w *world.World) {
		if w.IsMySQLItself() {
			w.Skip("only MariaDB has the type")
		}
		kind := map[bool]string{false: "uuid", true: "uniqueidentifier"}[w.Engine == testdb.SQLServer]
		require.NoError(w, w.Rival.Exec("CREATE TABLE devices (id int PRIMARY KEY, owner "+kind+", rack int, label varchar(40))").Error)
		db, events := recordedPool(w)
		upper := strings.ToUpper(world.FirstAccount.String())
		wroteRows(w, 1, db.Create(&device{ID: 1, Owner: upper, Rack: "007", Label: upper}))
		created := events.Granted()
		events.Reset()
		wroteRows(w, 1, db.Delete(&device{}, 1))
		assert.Equal(w, events.Granted(), created)
		assert.Subset(w, created, []string{"b:7", "c:" + upper})
	})
}

type (
	// Queued and Laned are exported, so that GORM maps their fields.
	Queued struct{ QueueID int }
	Laned  struct{ Lane string }
)

func (Queued) AppLocks() []applock.Template { return []applock.Template{{Name: "queue:{QueueID}"}} }
func (*Laned) AppLocks() []applock.Template { return []applock.Template{{Name: "lane:{Lane}"}} }

type ambiguous struct {
	ID int
	Queued
	*Laned
}

func TestTwoEmbeddedDeclarationsAreRefused(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.DB.Migrator().CreateTable(&ambiguous{}))
		for _, err := range []error{applock.Check(w.DB, &ambiguous{}), w.DB.Create(&ambiguous{}).Error} {
			assert.ErrorIs(w, err, applock.ErrInvalid)
			assert.ErrorContains(w, err, "Queued and Laned")
		}
		assert.Zero(w, countWhere(w, &ambiguous{}, "1 = 1"), "it can still be read")
	}, testdb.SQLite)
}

// GORM builds the write of a clause.Association so. The oldest supported version has no such clause.
func TestWriteTakesTheLockOfItsSubquery(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db := w.Pool(world.NoWait).WithContext(applock.SkipModelLocks(w.Context()))
		w.Hold(w.Rival, "post")
		paid := db.Clauses(applock.Lock("post")).Model(&world.Invoice{}).Select("id")
		assert.ErrorIs(w, db.Where("invoice_id IN (?)", paid).Delete(&world.Line{}).Error, applock.ErrTimeout)
		assert.Equal(w, 2, countWhere(w, &world.Line{}, "invoice_id = 1"))
	}, testdb.SQLite, testdb.Postgres)
}

func TestUpsertOnAConstraintUpdatesARowWithAGeneratedKey(t *testing.T) {
	world.Each(t, func(w *world.World) {
		require.NoError(w, w.Rival.Migrator().CreateTable(&world.Invoice{}))
		require.NoError(w, w.Rival.Exec("ALTER TABLE invoices ADD CONSTRAINT one_each UNIQUE (status)").Error)
		wroteRows(w, 1, w.Rival.Create(&world.Invoice{Status: "open"}))
		upsert := func(db *gorm.DB) error {
			return db.Clauses(clause.OnConflict{OnConstraint: "one_each", UpdateAll: true}).Create(&world.Invoice{Status: "open"}).Error
		}
		for _, inTransaction := range []bool{false, true} {
			db, events := recordedPool(w)
			if inTransaction {
				require.NoError(w, db.Transaction(upsert))
			} else {
				require.NoError(w, upsert(db))
			}
			assert.Equal(w, []string{"invoice:1"}, events.Granted())
		}
		assert.Equal(w, 1, countWhere(w, &world.Invoice{}, "1 = 1"))
	}, testdb.Postgres)
}
