package differential

import (
	"cmp"
	"fmt"
	"math/rand/v2"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// cartLine has a coarse name.
type cartLine struct {
	ID           int    `gorm:"primaryKey;autoIncrement:false"`
	State        string `gorm:"size:10;index"`
	CartID, Hits int
}

func (cartLine) AppLocks() []applock.Template { return []applock.Template{{Name: "cart:{CartID}"}} }

// hookedLine is a cartLine whose writes run a hook, which could count on a *sql.Tx.
type hookedLine cartLine

func (hookedLine) TableName() string            { return "cart_lines" }
func (hookedLine) AppLocks() []applock.Template { return cartLine{}.AppLocks() }
func (*hookedLine) BeforeSave(*gorm.DB) error   { return nil }
func (*hookedLine) BeforeDelete(*gorm.DB) error { return nil }

// member has a name of its own, and one for its owner.
type member struct {
	ID          int
	Email       string `gorm:"size:20;uniqueIndex"`
	Owner, Hits int
}

func (member) AppLocks() []applock.Template {
	return []applock.Template{{Name: "member:{ID}"}, {Name: "owner:{Owner}"}}
}

// seat has only a name of its own.
type seat struct {
	ID   int `gorm:"primaryKey;autoIncrement:false"`
	Hits int
}

func (seat) AppLocks() []applock.Template { return []applock.Template{{Name: "seat:{ID}"}} }

// product has no locks. Pick is the id of a line.
type product struct {
	ID         int `gorm:"primaryKey;autoIncrement:false"`
	Pick, Hits int
}

var workloadModels = []any{&cartLine{}, &member{}, &seat{}, &product{}}

const storedLines, carts = 800, 4

// fillWorkloadTables gives each worker a seat and a product, and deals the lines out to the carts.
func fillWorkloadTables(w *world.World) {
	lines, seats, products := make([]cartLine, storedLines), make([]seat, workers), make([]product, workers)
	for i := range lines {
		lines[i] = cartLine{ID: 1 + i, State: "open", CartID: cartOf(1 + i)}
	}
	for i := range workers {
		seats[i], products[i] = seat{ID: 1 + i}, product{ID: 1 + i, Pick: 1 + i}
	}
	require.NoError(w, w.Unlocked().Transaction(func(tx *gorm.DB) error {
		for _, m := range workloadModels {
			require.NoError(w, tx.Where("1 = 1").Delete(m).Error)
		}
		return cmp.Or(tx.CreateInBatches(lines, 400).Error, tx.Create(seats).Error, tx.Create(products).Error)
	}))
}

func storedHits(w *world.World) (total int) {
	for _, m := range workloadModels {
		var hits int
		require.NoError(w, w.Rival.Model(m).Select("COALESCE(SUM(hits), 0)").Scan(&hits).Error)
		total += hits
	}
	return total
}

func cartOf(line int) int { return line % carts }

func cartNames(ids ...int) (names []string) {
	for _, id := range ids {
		names = append(names, applock.Name("cart", id))
	}
	return names
}

// newID is one that no other operation uses.
func newID(worker, round int) int { return 1000 + 10*(workers*round+worker) }

var oneMore = gorm.Expr("hits + 1")

func hit(db *gorm.DB) error { return db.Update("hits", oneMore).Error }

func alone(hits int, statement func(*gorm.DB) error) operation {
	return operation{hits: hits, statement: statement}
}

func upsert(db *gorm.DB, table, key, owner string, record any) error {
	set := append(clause.AssignmentColumns([]string{owner}), clause.Assignments(map[string]any{"hits": gorm.Expr(table + ".hits + 1")})...)
	return db.Clauses(clause.OnConflict{Columns: []clause.Column{{Name: key}}, DoUpdates: set}).Create(record).Error
}

// beside has the first worker delete temporary lines, while the others insert lines.
func beside(model func() any) func(*rand.Rand, int, int) operation {
	return func(r *rand.Rand, worker, round int) operation {
		if worker == 0 {
			return alone(0, func(db *gorm.DB) error { return db.Where("state = 'tmp'").Delete(model()).Error })
		}
		line := cartLine{ID: newID(worker, round), State: []string{"tmp", "open"}[r.IntN(2)], CartID: 10 + worker}
		return alone(0, func(db *gorm.DB) error { return db.Create(&line).Error })
	}
}

// bySubquery has half of the workers change which three lines the others update.
func bySubquery(model func() any) func(*rand.Rand, int, int) operation {
	return func(r *rand.Rand, worker, _ int) operation {
		if id := 1 + r.IntN(3); worker%2 == 1 {
			return alone(0, func(db *gorm.DB) error { return db.Model(&product{ID: id}).Update("pick", id+3*r.IntN(20)).Error })
		}
		return alone(3, func(db *gorm.DB) error {
			return hit(db.Model(model()).Where("id IN (SELECT pick FROM products WHERE id <= 3)"))
		})
	}
}

var (
	notSQLServer = []testdb.Engine{testdb.SQLite, testdb.Postgres, testdb.MySQL}
	rowLockers   = []testdb.Engine{testdb.Postgres, testdb.MySQL}
)

var workloads = []workload{
	{name: "updates by key", next: func(r *rand.Rand, _, _ int) operation {
		return alone(1, func(db *gorm.DB) error { return hit(db.Model(&cartLine{ID: 1 + r.IntN(8)})) })
	}},
	{name: "moves between carts", next: func(r *rand.Rand, _, _ int) operation {
		return alone(1, func(db *gorm.DB) error {
			return db.Model(&cartLine{ID: 1 + r.IntN(3)}).Updates(map[string]any{"cart_id": r.IntN(workers), "hits": oneMore}).Error
		})
	}},
	{name: "updates of ranges", next: func(r *rand.Rand, _, _ int) operation {
		first := 1 + r.IntN(12)
		return alone(3, func(db *gorm.DB) error { return hit(db.Model(&cartLine{}).Where("id BETWEEN ? AND ?", first, first+2)) })
	}},
	{name: "upserts of one key", only: notSQLServer, next: func(_ *rand.Rand, worker, round int) operation {
		return alone(1, func(db *gorm.DB) error {
			return upsert(db, "cart_lines", "id", "cart_id", &hookedLine{ID: newID(0, round), CartID: worker, Hits: 1})
		})
	}},
	{name: "upserts of one unique key", only: notSQLServer, next: func(_ *rand.Rand, worker, round int) operation {
		return alone(1, func(db *gorm.DB) error {
			return upsert(db, "members", "email", "owner", &member{Email: fmt.Sprint("user", round), Owner: worker, Hits: 1})
		})
	}},
	{name: "updates by a subquery that changes", next: bySubquery(func() any { return &cartLine{} })},
	{name: "updates with hooks by a subquery that changes", next: bySubquery(func() any { return &hookedLine{} })},
	{name: "inserts beside a delete", next: beside(func() any { return &cartLine{} })},
	{name: "inserts beside a delete with hooks", next: beside(func() any { return &hookedLine{} })},
	{name: "own rows by a subquery, under own names", connections: 2, next: func(_ *rand.Rand, worker, _ int) operation {
		return alone(1, func(db *gorm.DB) error {
			update := func(tx *gorm.DB) error {
				return hit(tx.Model(&seat{}).Where("id IN (SELECT pick FROM products WHERE id = ?)", 1+worker))
			}
			if len(db.Plugins) == 0 {
				return db.Transaction(update)
			}
			return applock.WithAppLock(db, applock.Name("batch", worker), update)
		})
	}},
	// The writers are out of order, but all alike. The one worker that runs under ReportOnly only reads.
	{name: "a locking read beside transactions in its order", only: rowLockers, next: func(_ *rand.Rand, worker, _ int) operation {
		if worker%2 == 0 {
			return operation{transaction: func(tx *gorm.DB) error {
				return tx.Clauses(clause.Locking{Strength: clause.LockingStrengthUpdate}).Order("id").Find(&[]seat{}, []int{9, 10}).Error
			}}
		}
		return operation{hits: 2, transaction: func(tx *gorm.DB) error { return cmp.Or(hit(tx.Model(&seat{ID: 9})), hit(tx.Model(&seat{ID: 10}))) }}
	}},
	{name: "own lines of two carts in the order of the names", next: func(_ *rand.Rand, worker, _ int) operation {
		first := carts*(1+worker) + 1
		return operation{hits: 2, transaction: func(tx *gorm.DB) error {
			return cmp.Or(hit(tx.Model(&cartLine{ID: first})), hit(tx.Model(&cartLine{ID: first + 1})))
		}}
	}},
	{name: "own lines of two carts in any order", foretold: true, next: func(r *rand.Rand, worker, _ int) operation {
		order := r.Perm(carts)[:2]
		return operation{hits: 2, names: cartNames(order...), transaction: func(tx *gorm.DB) error {
			return cmp.Or(hit(tx.Model(&cartLine{ID: carts*(1+worker) + order[0]})), hit(tx.Model(&cartLine{ID: carts*(1+worker) + order[1]})))
		}}
	}},
	{name: "a new line and a product in either order", foretold: true, next: func(r *rand.Rand, worker, round int) operation {
		steps := []func(*gorm.DB) error{
			func(tx *gorm.DB) error { return tx.Create(&cartLine{ID: newID(worker, round), CartID: 1}).Error },
			func(tx *gorm.DB) error { return hit(tx.Model(&product{ID: 1})) },
		}
		first := r.IntN(2)
		return operation{hits: 1, names: cartNames(1), transaction: func(tx *gorm.DB) error { return cmp.Or(steps[first](tx), steps[1-first](tx)) }}
	}},
	{name: "Exec on a row and then its model", foretold: true, next: func(_ *rand.Rand, _, round int) operation {
		return operation{hits: 1 + round%2, names: cartNames(1), transaction: func(tx *gorm.DB) (err error) {
			if round%2 == 1 {
				err = tx.Exec("UPDATE cart_lines SET hits = hits + 1 WHERE id = 1").Error
			}
			return cmp.Or(err, hit(tx.Model(&cartLine{ID: 1})))
		}}
	}},
	{name: "CreateInBatches over several carts", foretold: true, next: func(r *rand.Rand, worker, round int) operation {
		order := r.Perm(carts)
		lines := make([]cartLine, carts)
		for i, cart := range order {
			lines[i] = cartLine{ID: newID(worker, round) + i, CartID: cart, Hits: 1}
		}
		return operation{hits: carts, names: cartNames(order...), transaction: func(tx *gorm.DB) error { return tx.CreateInBatches(lines, 2).Error }}
	}},
}
