package model_test

import (
	"context"
	"database/sql"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/sqlserver"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// with puts common table expressions before the verb of an update.
type with struct{ clause.Expr }

func (c with) ModifyStatement(stmt *gorm.Statement) {
	stmt.Clauses["UPDATE"] = clause.Clause{Name: "UPDATE", BeforeExpression: c.Expr, Expression: clause.Update{}}
}

func TestUpdateMayHaveAWithClause(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		update := func(db *gorm.DB, tables string) *gorm.DB {
			return db.Model(&item{}).Clauses(with{gorm.Expr(tables, 2)}).Where("box_id IN (SELECT id FROM picked) AND amount > ?", 0).Update("amount", 1)
		}
		writesItemsAsPlainGORM(w, []string{"box:1", "box:2"}, func(db *gorm.DB) *gorm.DB {
			return update(db, "WITH picked AS (SELECT id FROM boxes WHERE id <= ?)")
		})
		if w.Engine == testdb.Postgres {
			assert.ErrorIs(w, update(w.DB, "WITH picked AS (DELETE FROM boxes WHERE id <= ? RETURNING id)").Error, applock.ErrUnsupported)
			assert.Equal(w, 3, countWhere(w, &box{}, "1 = 1"))
		}
	}, testdb.SQLite, testdb.Postgres, testdb.SQLServer) // MariaDB has no such update
}

// A writer without locks moves one of the rows between the check and the write.
func TestWriteThatBeginsAgainDoesItsWorkOnce(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		db, events := recordedPool(w)
		move := builtValue(sync.OnceFunc(func() { wroteRows(w, 1, failOnStall(w, w.Rival).Exec("UPDATE items SET box_id = 3 WHERE id = 2")) }))
		var returned []item
		result := db.Model(&returned).Where("amount >= 30")
		if w.Engine == testdb.Postgres {
			result = result.Clauses(clause.Returning{})
		}
		wroteRows(w, 2, result.Update("amount", gorm.Expr("amount + ?", move)))
		assert.Equal(w, 2, countWhere(w, &item{}, "amount IN (41, 31)"))
		assert.Equal(w, []string{"box:1", "box:3"}, events.Granted())
		if w.Engine == testdb.Postgres {
			assert.ElementsMatch(w, []int{1, 2}, idsOfItems(returned))
		}
	}, rowLockers...)
}

// A writer without locks moves the row that the upsert has found. The hook writes through the context.
func TestWriteThatBeginsAgainLosesNoWriteOfAHook(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		db := w.Pool(applock.JoinContext())
		ctx := world.WithHook(w.Context(), func(name string, tx *gorm.DB) error {
			if name == "after" {
				return nil
			}
			wroteRows(w, 1, w.Rival.Create(&world.Line{ID: 9, InvoiceID: world.Ptr(2)}))
			return db.WithContext(tx.Statement.Context).Exec("UPDATE stocks SET units = 6 WHERE shop = 1").Error
		})
		raced := builtValue(sync.OnceFunc(func() {
			wroteRows(w, 1, w.Rival.Exec("UPDATE ? SET invoice_id = 1 WHERE id = 9", clause.Table{Name: "lines"}))
		}))
		upsert := clause.OnConflict{Columns: byID, DoUpdates: clause.Assignments(values{"amount": raced})}
		err := db.WithContext(ctx).Clauses(upsert).Create(&world.Line{ID: 9, InvoiceID: world.Ptr(3)}).Error
		assert.Equal(w, err == nil, countWhere(w, &world.Stock{}, "units = 6") == 1, "the hook's write stands or falls with the upsert: %v", err)
	}, testdb.Postgres)
}

func TestFailureThatAHookIgnoresIsExplained(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		for _, ignoring := range []string{"before", "after"} {
			ctx := world.WithHook(w.Context(), func(name string, tx *gorm.DB) error {
				if name == ignoring {
					assert.Error(w, tx.Exec("DELETE FROM missing").Error)
				}
				return nil
			})
			err := w.Configured(&gorm.Config{SkipDefaultTransaction: true}).WithContext(ctx).Model(&world.Line{ID: 1}).Update("amount", 11).Error
			assert.ErrorIs(w, err, applock.ErrUnsupported, ignoring)
			assert.ErrorContains(w, err, "SkipDefaultTransaction")
			assert.Equal(w, 10, amountOfLine(w, 1))
		}
	}, testdb.Postgres)
}

func TestFullLockTableNamesTheSetting(t *testing.T) {
	world.NeedsFull(t)
	w := world.New(t, testdb.NewPrivate(t, testdb.Postgres))
	const rows = 200_000
	require.NoError(t, w.DB.Exec("CREATE TABLE claimable_jobs AS SELECT generate_series(1, 200000) AS id, 0 AS worker").Error)
	err := w.Pool(applock.MaxLocks(rows)).Model(&claimableJob{}).Where("worker = 0").Update("worker", 1).Error
	assert.ErrorIs(t, err, applock.ErrTooManyLocks)
	for _, word := range []string{"max_locks_per_transaction", "LockInBatches"} {
		assert.ErrorContains(t, err, word)
	}
	assert.ErrorAs(t, err, new(interface{ SQLState() string }))
}

func TestWriteDoesNotWaitForRowsThatACallbackRulesOut(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		for _, before := range []string{"applock:lock", "gorm:update"} {
			db := w.Pool(world.NoWait)
			require.NoError(w, db.Callback().Update().Before(before).Register("test:tenant", func(db *gorm.DB) { addedCondition("box_id = 1").ModifyStatement(db.Statement) }))
			update := func() *gorm.DB {
				return db.Model(&item{}).Where("amount > 0").Update("amount", gorm.Expr("amount + 1"))
			}
			if before == "gorm:update" { // from which the plugin learns of the callback
				wroteRows(w, 2, update())
			}
			release := w.Hold(w.Rival, "box:2")
			wroteRows(w, 2, update())
			release()
			release = w.Hold(w.Rival, "box:1")
			assert.ErrorIs(w, update().Error, applock.ErrTimeout)
			release()
		}
	}, world.Servers...)
}

// A callback that comes first counts from the first statement on.
func TestCallbackBeforeTheLockNarrowsADeleteInATransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		db, events := recordedPool(w, world.NoWait)
		require.NoError(w, db.Callback().Delete().Before("applock:lock").Register("test:tenant", func(db *gorm.DB) { addedCondition("box_id = 1").ModifyStatement(db.Statement) }))
		w.Hold(w.Rival, "box:2")
		require.NoError(w, db.Transaction(func(tx *gorm.DB) error { return tx.Where("amount > 0").Delete(&item{}).Error }))
		assert.Equal(w, []string{"box:1"}, events.Granted())
		assert.Equal(w, 2, countWhere(w, &item{}, "1 = 1"))
	}, world.Servers...)
}

// shardedPool is both a pool and a transaction.
type shardedPool struct{ gorm.ConnPool }

func (p shardedPool) BeginTx(context.Context, *sql.TxOptions) (gorm.ConnPool, error) { return p, nil }
func (shardedPool) Commit() error                                                    { return nil }
func (shardedPool) Rollback() error                                                  { return nil }

func TestCheckRefusesAPoolThatIsSwappedInEachStatement(t *testing.T) {
	install := func(db *gorm.DB) error {
		return db.Callback().Delete().Before("*").Register("test:shard", func(db *gorm.DB) { db.Statement.ConnPool = shardedPool{db.Statement.ConnPool} })
	}
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		inBothOrders(w, gorm.Config{}, install, func(w *world.World, _ *world.Recorder) {
			err := applock.Check(w.DB, &world.Line{})
			assert.ErrorIs(w, err, applock.ErrUnsupported)
			assert.ErrorContains(w, err, "sharding")
			assert.ErrorIs(w, w.DB.Delete(&world.Line{ID: 1}).Error, applock.ErrUnsupported)
		})
	}, testdb.SQLite)
}

func TestSQLServerRepeatsALookupUnderWhichDataMoved(t *testing.T) {
	var lookups atomic.Int64
	peer := tdspeer.Start(t, func(r tdspeer.Request) tdspeer.Reply {
		if strings.Contains(r.SQL, "applock @") {
			return world.Code(0)
		} else if strings.Contains(r.SQL, "READUNCOMMITTED") && lookups.Add(1) == 1 {
			return tdspeer.Reply{Errors: []int32{601}}
		}
		return tdspeer.Reply{}
	})
	w := world.New(t, &testdb.Database{Engine: testdb.SQLServer, DSN: peer.DSN()})
	assert.NoError(t, w.Begin(w.DB).Model(&world.Line{}).Where("amount = 1").Update("amount", 2).Error)
	assert.EqualValues(t, 2, lookups.Load())
}

// A nonclustered primary key could answer a look-up of the key alone.
func TestSQLServerRecordLockChecksTheRowItself(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	assert.ErrorIs(t, applock.WithRecordLock(w.Begin(w.DB), world.InvoiceNo(1), w.MustNotRun), gorm.ErrRecordNotFound)
	var sent string
	for _, r := range peer.Requests() {
		sent += r.SQL + "\n"
	}
	assert.Regexp(t, `SELECT \*, .* FROM "invoices" WITH \(UPDLOCK\)`, sent)
}

// Babelfish has no MERGE, so this sends the fenced assignment in an update.
func TestSQLServerFenceFailsOnARowThatIsNotHeld(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		e, set := sqlserver.Engine{}, clause.Assignments(values{"amount": clause.Column{Table: "items", Name: "id"}})
		held := e.OneOf([]string{"COALESCE(" + e.Fingerprint("items.box_id", true) + ", 'null')", "':'"}, []string{"1:"})
		set = e.FenceUpsert(clause.OnConflict{DoUpdates: set}, clause.Column{Table: "items", Name: "id"}, held).DoUpdates
		update := func(id int) *gorm.DB {
			return w.Rival.Table("items").Where("id = ?", id).Clauses(set).Updates(values{})
		}
		wroteRows(w, 1, update(2))
		err := update(3).Error
		assert.True(w, engine.IsFenceError(err), err)
		assert.Equal(w, 1, countWhere(w, &item{}, "amount = id"))
	}, testdb.SQLServer)
}
