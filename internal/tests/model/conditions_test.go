package model_test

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
	"gorm.io/gorm/schema"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// addedCondition is a field's clause that adds a condition, as gorm.DeletedAt's does.
type addedCondition string

func (addedCondition) Name() string               { return "" }
func (addedCondition) Build(clause.Builder)       {}
func (addedCondition) MergeClause(*clause.Clause) {}

func (c addedCondition) ModifyStatement(stmt *gorm.Statement) {
	stmt.AddClause(clause.Where{Exprs: []clause.Expression{gorm.Expr(string(c))}})
}

type hiddenFlag int

func (hiddenFlag) QueryClauses(*schema.Field) []clause.Interface {
	return []clause.Interface{addedCondition("hidden = 0")}
}

type hideableNote struct {
	ID             int `gorm:"primaryKey;autoIncrement:false"`
	FolderID, Hits int
	Hidden         hiddenFlag
	DeletedAt      gorm.DeletedAt // a field with clauses for writes too
}

func (hideableNote) AppLocks() []applock.Template {
	return []applock.Template{{Name: "folder:{FolderID}"}}
}

func TestRowThatOnlyQueriesHideIsWritten(t *testing.T) {
	world.Each(t, func(w *world.World) {
		tableOfRows(w, []hideableNote{{ID: 1, FolderID: 7, Hidden: 1}})
		db, events := recordedPool(w)
		wroteRows(w, 1, db.Model(&hideableNote{}).Where("hits = 0").Update("hits", 1))
		wroteRows(w, 1, db.Delete(&hideableNote{ID: 1}))
		assert.Equal(w, []string{"folder:7"}, events.Granted())
	})
}

type draftFlag int

func (draftFlag) UpdateClauses(*schema.Field) []clause.Interface {
	return []clause.Interface{addedCondition("draft = 1")}
}

func (f draftFlag) DeleteClauses(field *schema.Field) []clause.Interface {
	return f.UpdateClauses(field)
}

type draftNote struct {
	ID             int `gorm:"primaryKey;autoIncrement:false"`
	FolderID, Hits int
	Draft          draftFlag
}

func (draftNote) AppLocks() []applock.Template {
	return []applock.Template{{Name: "folder:{FolderID}"}}
}

func TestConditionThatOnlyAFieldAddsIsLocked(t *testing.T) {
	world.Each(t, func(w *world.World) {
		tableOfRows(w, []draftNote{{ID: 1, FolderID: 7, Draft: 1}, {ID: 2, FolderID: 8}})
		db, events := recordedPool(w)
		wroteRows(w, 1, db.Model(&draftNote{}).Update("hits", 1))
		assert.Equal(w, []string{"folder:7"}, events.Granted())
		events.Reset()
		wroteRows(w, 1, db.Delete(&draftNote{}))
		assert.Equal(w, []string{"folder:7"}, events.Granted())
	})
}

func TestConditionMayEndInAComment(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		likePlainGORM(w, 2, "invoice:1", func(db *gorm.DB) *gorm.DB {
			return db.Model(&world.Line{}).Where("amount < 30 -- open ones").Update("amount", 1)
		})
		likePlainGORM(w, 3, "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB { return db.Where("amount < 40 -- open ones").Delete(&world.Line{}) })
	})
}

func TestWritesThatJoinLockTheRowsThatTheyChange(t *testing.T) {
	const paid = "invoices.id = invoice_id AND invoices.id = 1"
	invoices := clause.Table{Name: "invoices"}
	updateFrom := func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{}).Clauses(clause.From{Tables: []clause.Table{invoices}}).Where(paid).Update("amount", gorm.Expr("invoices.id"))
	}
	manyMatches := func(db *gorm.DB) *gorm.DB {
		return db.Model(&world.Line{}).Clauses(clause.From{Tables: []clause.Table{invoices}}).Where("invoice_id = 1 AND invoices.id > 0").Update("amount", 1)
	}
	writes := map[testdb.Engine]map[string]func(*gorm.DB) *gorm.DB{
		testdb.SQLite: {"update from": updateFrom, "many matches": manyMatches},
		testdb.Postgres: {"update from": updateFrom, "many matches": manyMatches,
			"delete using": func(db *gorm.DB) *gorm.DB { return db.Table("lines USING invoices").Where(paid).Delete(&world.Line{}) }},
		testdb.MySQL: {
			"update join": func(db *gorm.DB) *gorm.DB {
				return db.Model(&world.Line{}).Table("`lines` JOIN invoices ON invoices.id = invoice_id").Where("invoices.id = 1").Update("amount", 1)
			},
			"delete join": func(db *gorm.DB) *gorm.DB {
				join := clause.Join{Table: invoices, ON: clause.Where{Exprs: []clause.Expression{gorm.Expr("invoices.id = invoice_id")}}}
				return db.Clauses(clause.Delete{Modifier: "`lines`"}, clause.From{Joins: []clause.Join{join}}).Where("invoices.id = 1").Delete(&world.Line{})
			}},
	}
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		for name, write := range writes[w.Engine] {
			w.Sub(name, func(w *world.World) { likePlainGORM(w, 2, "invoice:1", write) })
		}
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

func updateWithTableHint(db *gorm.DB) *gorm.DB {
	return db.Model(&world.Line{}).Table("lines WITH (ROWLOCK)").Where("amount < 30").Update("amount", 1)
}

func TestTableHintIsKept(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		likePlainGORM(w, 2, "invoice:1", updateWithTableHint)
	}, testdb.SQLServer)
}

func TestSQLServerGetsOneListOfTableHints(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	require.NoError(t, updateWithTableHint(w.DB).Error)
	require.NoError(t, updateWithTableHint(w.Begin(w.DB)).Error)
	hinted := 0
	for _, r := range peer.Requests() {
		assert.NotRegexp(t, `(?i)WITH\s*\([^()]*\)\s*WITH\s*\(`, r.SQL)
		hinted += strings.Count(r.SQL, "ROWLOCK")
	}
	assert.NotZero(t, hinted)
}

// The MERGE skips no row, and locks no range of keys. Its fence stops it at a row that was not found.
func TestSQLServerUpsertLooksPastNoLockedRow(t *testing.T) {
	w, peer := world.Scripted(t, nil)
	require.NoError(t, w.DB.Table("lines WITH (READPAST)").Save([]world.Line{{ID: 1, InvoiceID: world.Ptr(1), Amount: 0}}).Error)
	var sent string
	for _, r := range peer.Requests() {
		sent += r.SQL + "\n"
	}
	assert.Contains(t, sent, "lines WITH (UPDLOCK)")
	assert.Regexp(t, `WHEN MATCHED THEN UPDATE SET "invoice_id"=CASE WHEN CAST\(CASE WHEN "lines"."id" IS NULL OR CHARINDEX.* THEN "excluded"."invoice_id" END,"amount"="excluded"."amount" WHEN NOT`, sent)
	assert.NotContains(t, sent, "HOLDLOCK")
	assert.NotContains(t, sent, "READPAST")
}

func TestRowThatMovesWithoutLocksIsNeverDropped(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("ignores table hints")
		w.CreateModels()
		for _, moment := range []string{"in a hook", "before the SQL"} {
			w.Seed()
			move := sync.OnceFunc(func() {
				// If the check has locked the row, the move gives up, which is as good.
				ctx, cancel := context.WithTimeout(applock.SkipModelLocks(w.Context()), time.Second)
				defer cancel()
				w.Rival.WithContext(ctx).Model(&world.Line{ID: 1}).Update("invoice_id", 3)
			})
			db := w.Pool()
			if moment == "in a hook" {
				db = db.WithContext(world.WithHook(w.Context(), func(string, *gorm.DB) error {
					move()
					return nil
				}))
			} else {
				require.NoError(w, db.Callback().Update().Before("gorm:update").Register("test:move", func(*gorm.DB) { move() }))
			}
			if result := db.Model(&world.Line{}).Where("id = 1").Update("amount", 11); result.Error != nil {
				assert.Equal(w, 10, amountOfLine(w, 1), moment)
			} else {
				assert.EqualValues(w, 1, result.RowsAffected, moment)
				assert.Equal(w, 11, amountOfLine(w, 1), moment)
			}
		}
	}, world.Servers...)
}

type claimableJob struct {
	ID     int `gorm:"primaryKey;autoIncrement:false"`
	Worker int
}

func (claimableJob) AppLocks() []applock.Template { return []applock.Template{{Name: "job:{ID}"}} }

// claimJobsInParallel has eight workers claim size jobs at a time, with plenty left.
func claimJobsInParallel(w *world.World, size int, condition string) {
	const workers, rounds = 8, 15
	jobs := make([]claimableJob, 2*workers*rounds*size)
	for i := range jobs {
		jobs[i].ID = 1 + i
	}
	tableOfRows(w, jobs)
	world.InParallel(workers, func(worker int) {
		db := []*gorm.DB{w.DB, w.Rival}[worker%2]
		for range rounds {
			if !wroteRows(w, size, db.Model(&claimableJob{}).Where(condition).Update("worker", 1+worker)) {
				return
			}
		}
	})
	assert.Equal(w, workers*rounds*size, countWhere(w, &claimableJob{}, "worker > 0"))
}

func TestEachClaimGetsAJob(t *testing.T) {
	world.Each(t, func(w *world.World) {
		claimJobsInParallel(w, 1, "id = (SELECT id FROM claimable_jobs WHERE worker = 0 ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED)")
	}, testdb.Postgres, testdb.MySQL)
}

// MySQL has no LIMIT in an IN subquery.
func TestEachClaimGetsItsFullNumberOfJobs(t *testing.T) {
	world.Each(t, func(w *world.World) {
		claimJobsInParallel(w, 5, "id IN (SELECT id FROM claimable_jobs WHERE worker = 0 ORDER BY id LIMIT 5 FOR UPDATE SKIP LOCKED)")
	}, testdb.Postgres)
}

func TestOrInsideAnArgumentWidensAKeyedWrite(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateModels()
		likePlainGORM(w, 2, "invoice:1 invoice:2", func(db *gorm.DB) *gorm.DB {
			return db.Unscoped().Model(world.InvoiceNo(1)).Where("?", gorm.Expr("id = 2 OR id > 0")).UpdateColumn("status", "paid")
		})
	})
}

// The subquery gains two items after the check, of which one has a name that is held.
func TestSubqueryThatGrowsIsNotHalfFollowed(t *testing.T) {
	world.Each(t, func(w *world.World) {
		createItems(w)
		require.NoError(w, w.Rival.Exec("CREATE TABLE wanted AS SELECT 1 AS id").Error)
		grow := builtValue(sync.OnceFunc(func() { wroteRows(w, 2, w.Rival.Exec("INSERT INTO wanted VALUES (2), (3)")) }))
		wroteRows(w, 1, w.DB.Model(&item{}).Where("id IN (SELECT id FROM wanted)").Update("amount", grow))
		assert.Equal(w, 1, countWhere(w, &item{}, "id = 1 AND amount = 1"), "as plain GORM would have at the check")
	}, testdb.Postgres)
}
