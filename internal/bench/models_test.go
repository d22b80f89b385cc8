package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

const (
	fewRows, manyRows = 1000, 10_000
	walkedRows        = 1_000_000
	batchSize         = 1000
)

type line struct {
	ID                int `gorm:"primaryKey;autoIncrement:false"`
	InvoiceID, Amount int
}

func (line) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{InvoiceID}"}} }

type stock struct {
	Shop   int    `gorm:"primaryKey;autoIncrement:false"`
	Code   string `gorm:"primaryKey;size:20"`
	Amount int
}

func (stock) AppLocks() []applock.Template { return []applock.Template{{Name: "shop:{Shop}"}} }

// shelf is a stock whose whole key is its name.
type shelf stock

func (shelf) AppLocks() []applock.Template { return []applock.Template{{Name: "shelf:{Shop}:{Code}"}} }

// modelRig is a database with a pool that has the plugin and one that has not.
type modelRig struct {
	*testing.B
	engine        testdb.Engine
	plugin, plain *gorm.DB
}

// BenchmarkModels prints how model locks grow with the rows of a write.
func BenchmarkModels(b *testing.B) {
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLite, testdb.SQLServer} {
		b.Run(string(e), func(b *testing.B) {
			d := testdb.New(b, e)
			r := modelRig{b, e, d.Open(b), d.Open(b)}
			require.NoError(b, r.plugin.Use(applock.New(applock.Timeout(timeoutSeconds*time.Second), applock.MaxLocks(manyRows))))

			fmt.Printf("\n| %s | 1,000 rows | 10,000 rows | Plain GORM, 10,000 rows | Growth | Against plain GORM |\n|---|--:|--:|--:|---|--:|\n", e)
			r.growth("Update by condition, ten names", tableOf(r, func(i int) line { return line{1 + i, i % 10, 0} }, updateAll))
			r.growth("Update by condition, a name per row", tableOf(r, func(i int) line { return line{1 + i, i, 0} }, updateAll))
			r.growth("Composite key, ten names", tableOf(r, func(i int) stock { return stock{i % 10, fmt.Sprint("c", i), 0} }, updateAll))
			r.growth("Composite key, a name per row", tableOf(r, func(i int) shelf { return shelf{i % 10, fmt.Sprint("c", i), 0} }, updateAll))
			if e != testdb.SQLServer { // GORM's own statement would pass 2,100 parameters
				r.growth("Save of a slice, ten names", tableOf(r, func(i int) line { return line{1 + i, i % 10, 0} }, saveAll))
				r.growth("Save of a slice, a name per row", tableOf(r, func(i int) line { return line{1 + i, i, 0} }, saveAll))
				r.growth("Save, composite key, a name per row", tableOf(r, func(i int) shelf { return shelf{i % 10, fmt.Sprint("c", i), 0} }, saveAll))
			}
			r.walks()
			b.ReportMetric(0, "ns/op")
		})
	}
}

func updateAll[T any](db *gorm.DB, _ []T) error {
	return db.Model(new(T)).Where("amount >= ?", 0).Update("amount", gorm.Expr("amount + 1")).Error
}

func saveAll[T any](db *gorm.DB, records []T) error { return db.Save(records).Error }

// workload makes a new table of n rows, and returns a write of them all.
type workload func(n int) (write func(*gorm.DB) error)

func tableOf[T any](r modelRig, record func(i int) T, write func(*gorm.DB, []T) error) workload {
	return func(n int) func(*gorm.DB) error {
		records := make([]T, n)
		for i := range records {
			records[i] = record(i)
		}
		r.recreate(new(T))
		require.NoError(r, r.plain.CreateInBatches(records, 500).Error)
		r.analyze()
		return func(db *gorm.DB) error { return write(db, records) }
	}
}

func (r modelRig) recreate(model any) {
	require.NoError(r, r.plain.Migrator().DropTable(model))
	require.NoError(r, r.plain.Migrator().CreateTable(model))
}

// analyze gives PostgreSQL the statistics that a table in use would have.
func (r modelRig) analyze() {
	if r.engine == testdb.Postgres {
		require.NoError(r, r.plain.Exec("ANALYZE").Error)
	}
}

func (r modelRig) growth(work string, load workload) {
	measure := func(db *gorm.DB, write func(*gorm.DB) error) (ms, kb float64) {
		return cost(func() { require.NoError(r, write(db), work) })
	}
	few := load(fewRows)
	small := medians(func() []float64 {
		ms, kb := measure(r.plugin, few)
		return []float64{ms, kb}
	})
	many := load(manyRows)
	large := medians(func() []float64 {
		ms, kb := measure(r.plugin, many)
		plainMS, _ := measure(r.plain, many)
		return []float64{ms, kb, plainMS}
	})
	row(work, "%.1f ms, %.0f kB | %.1f ms, %.0f kB | %.1f ms | %.1f × the time, %.1f × the memory | %.1f ×",
		small[0], small[1], large[0], large[1], large[2], large[0]/small[0], large[1]/small[1], large[0]/large[2])
}

// walks has LockInBatches update a tenth of a large table, and then all of it.
func (r modelRig) walks() {
	r.recreate(&line{})
	require.NoError(r, r.plain.Create(&line{ID: 1}).Error)
	lines := r.plain.Statement.Quote("lines")
	for n := 1; n < walkedRows; n *= 2 { // ten rows in a row share an invoice
		double := fmt.Sprintf("INSERT INTO %[1]s (id, invoice_id, amount) SELECT id + %[2]d, (id + %[2]d - (id + %[2]d) %% 10) / 10, 0 FROM %[1]s WHERE id <= %[3]d",
			lines, n, walkedRows-n)
		require.NoError(r, r.plain.Exec(double).Error)
	}
	r.analyze()

	fmt.Printf("\n| %s, LockInBatches | Time | Peak live heap |\n|---|--:|--:|\n", r.engine)
	for _, walk := range []struct {
		work string
		rows int
	}{{"100,000 rows", walkedRows / 10}, {"1,000,000 rows", walkedRows}} {
		var batch []line
		walked, peak, before, began := 0, 0.0, liveHeap(), time.Now()
		require.NoError(r, applock.LockInBatches(r.plugin.Where("id <= ?", walk.rows), &batch, batchSize, func(tx *gorm.DB) error {
			err := tx.Model(&line{}).Where("id BETWEEN ? AND ?", batch[0].ID, batch[len(batch)-1].ID).Update("amount", gorm.Expr("amount + 1")).Error
			if walked += len(batch); walked%(20*batchSize) == 0 {
				peak = max(peak, liveHeap()-before)
			}
			return err
		}))
		require.Equal(r, walk.rows, walked)
		row(walk.work, "%.1f s | %.0f kB", time.Since(began).Seconds(), peak/1e3)
	}
}

// invoice is named by its key.
type invoice struct {
	ID     int `gorm:"primaryKey;autoIncrement:false"`
	Amount int
}

func (invoice) AppLocks() []applock.Template { return []applock.Template{{Name: "invoice:{ID}"}} }

// BenchmarkConcurrentModels prints the throughput of twelve workers that write models over a 1 ms link.
func BenchmarkConcurrentModels(b *testing.B) {
	const workers = 12
	more := gorm.Expr("amount + 1")
	writes := []struct {
		work  string
		write func(db *gorm.DB, id int) *gorm.DB
	}{
		{"By key, own name", func(db *gorm.DB, id int) *gorm.DB { return db.Model(&invoice{ID: id}).Update("amount", more) }},
		{"By key, own parent", func(db *gorm.DB, id int) *gorm.DB {
			return db.Model(&line{ID: id, InvoiceID: id}).Update("amount", more)
		}},
		{"By condition, own parent", func(db *gorm.DB, id int) *gorm.DB {
			return db.Model(&line{}).Where("id BETWEEN ? AND ?", 100*id, 100*id).Update("amount", more)
		}},
		{"By key, one parent for all", func(db *gorm.DB, id int) *gorm.DB {
			return db.Model(&line{ID: 100*id + 50, InvoiceID: 99}).Update("amount", more)
		}},
	}
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL, testdb.SQLServer} {
		b.Run(string(e), func(b *testing.B) {
			linked, proxy := testdb.New(b, e).Proxied(b)
			r := newRig(b, linked)
			plain, pools := r.none.db, []*gorm.DB{r.none.db, r.plugin.db, r.connector.db}
			require.NoError(b, plain.Migrator().CreateTable(&invoice{}, &line{}))
			for id := 1; id <= workers; id++ { // with a row in between, so that no range touches another's
				require.NoError(b, plain.Create(&invoice{ID: id}).Error)
				require.NoError(b, plain.Create([]line{{id, id, 0}, {100 * id, id, 0}, {100*id + 1, id, 0}, {100*id + 50, 99, 0}}).Error)
			}
			for _, db := range pools {
				world.SQLDB(b, db).SetMaxOpenConns(workers)
				world.SQLDB(b, db).SetMaxIdleConns(workers)
			}
			proxy.SetLatency(time.Millisecond)

			fmt.Printf("\n| %s, 12 workers | Plain GORM, per second | Locked | With Connector | Round trips: plain | Locked | With Connector |\n|---|--:|--:|--:|--:|--:|--:|\n", e)
			for _, w := range writes {
				f := medians(func() (figures []float64) {
					for _, db := range pools {
						c := newCrowd(workers, func(worker int) { assert.NoError(b, w.write(db, 1+worker).Error) })
						rate := rates(c)[0]
						c.workers.Wait()
						before := proxy.RoundTrips()
						require.NoError(b, w.write(db, 1).Error)
						figures = append(figures, rate, float64(proxy.RoundTrips()-before))
					}
					return figures
				})
				row(w.work, "%.0f | %.0f%% | %.0f%% | %.0f | %.0f | %.0f", f[0], 100*f[2]/f[0], 100*f[4]/f[0], f[1], f[3], f[5])
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
