package differential

import (
	"errors"
	"fmt"
	"reflect"

	"gorm.io/gorm"
	"gorm.io/gorm/callbacks"

	"github.com/gorm-applock/applock/internal/testdb"
)

// neighbour is another plugin, which both twins have.
type neighbour struct {
	name     string
	register func(w *twin) error
	// late has it registered after applock.
	late bool
	// skipTransaction turns on SkipDefaultTransaction.
	skipTransaction bool
	// often is a form that its rounds run more often.
	often *form
}

var neighbours = []neighbour{
	{name: "filters writes, registered last", register: filterWrites, late: true},
	{name: "filters queries", register: filterQueries},
	{name: "filters all", register: func(w *twin) error { return errors.Join(filterWrites(w), filterQueries(w)) }, late: true},
	{name: "caches queries", register: cacheQueries, often: &recordLockForm},
	{name: "reads after the commit", register: readAfterCommit},
	{name: "filters writes", register: filterWrites},
	{name: "reads after the commit, registered last", register: readAfterCommit, late: true, skipTransaction: true},
}

func filter(db *gorm.DB) {
	if db.Statement.Table == "items" {
		db.Statement.AddClause(where("n <> 2"))
	}
}

func filterWrites(w *twin) error {
	return errors.Join(w.db.Callback().Update().Before("gorm:update").Register("filter", filter),
		w.db.Callback().Delete().Before("gorm:delete").Register("filter", filter))
}

func filterQueries(w *twin) error {
	return errors.Join(w.db.Callback().Query().Before("gorm:query").Register("filter", filter),
		w.db.Callback().Row().Before("gorm:row").Register("filter", filter))
}

// bypassCache is a setting under which a query reaches the server.
const bypassCache = "cache:bypass"

// cacheQueries answers a query for one record from memory, if it has been asked before.
func cacheQueries(w *twin) error {
	cache := map[string]any{}
	return w.db.Callback().Query().Replace("gorm:query", func(db *gorm.DB) {
		dest := db.Statement.ReflectValue
		if _, bypass := db.Get(bypassCache); bypass || db.Error != nil || db.DryRun || !dest.CanSet() {
			callbacks.Query(db)
			return
		}
		callbacks.BuildQuerySQL(db)
		key := fmt.Sprint(generatorOf(db).seed, dest.Type(), db.Explain(db.Statement.SQL.String(), db.Statement.Vars...))
		if cached, ok := cache[key]; ok {
			dest.Set(reflect.ValueOf(cached))
			db.RowsAffected = 1
		} else if callbacks.Query(db); db.RowsAffected == 1 {
			cache[key] = dest.Interface()
		}
	})
}

// readAfterCommit records what another connection sees once a write has ended.
func readAfterCommit(w *twin) error {
	read := func(db *gorm.DB) {
		// On SQL Server the read would wait for an enclosing transaction.
		if db.Error == nil && db.Statement.Table == "items" && w.schema.engine != testdb.SQLServer {
			var seen []string
			_ = db.AddError(w.admin.Raw("SELECT code FROM items WHERE n < 50 ORDER BY code").Scan(&seen).Error)
			g := generatorOf(db)
			g.calls = append(g.calls, fmt.Sprint("after the commit: ", seen))
		}
	}
	const commit = "gorm:commit_or_rollback_transaction"
	all := w.db.Callback()
	return errors.Join(all.Create().After(commit).Register("read", read), all.Update().After(commit).Register("read", read),
		all.Delete().After(commit).Register("read", read))
}
