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

func findItems(query *gorm.DB) ([]int, error) {
	var found []item
	err := query.Find(&found).Error
	return idsOfItems(found), err
}

func scanItems(query *gorm.DB) (values []int, err error) {
	err = query.Model(&item{}).Scan(&values).Error
	return values, err
}

func TestLockingReadReturnsWhatPlainGORMDoes(t *testing.T) {
	const all = "box:1 box:2 box:3"
	reads := []struct {
		name, locks string
		// merges is set for a read that PostgreSQL cannot lock.
		merges bool
		read   func(tx *gorm.DB) ([]int, error)
	}{
		{"join, ordered by a selected column", "box:1", false, func(tx *gorm.DB) ([]int, error) {
			return findItems(tx.Select("items.id AS id").Joins(joinBoxes).Order("id").Limit(2))
		}},
		{"join, ordered by a relation", "box:2 box:3", false, func(tx *gorm.DB) ([]int, error) {
			return findItems(tx.InnerJoins("Box").Order(clause.OrderByColumn{Column: clause.Column{Name: "Box__name"}}).Limit(2))
		}},
		{"columns with one name", "box:1", false, func(tx *gorm.DB) ([]int, error) {
			return findItems(tx.Select("boxes.*, items.*").Joins(joinBoxes).Order("items.id").Limit(2))
		}},
		{"quoted table with an alias", all, false, func(tx *gorm.DB) ([]int, error) {
			return findItems(tx.Table(tx.Statement.Quote("items") + " i").Select("i.*").Joins("JOIN boxes b ON b.id = i.box_id").Order("i.id"))
		}},
		{"the model's table is only joined", "", false, func(tx *gorm.DB) ([]int, error) {
			return findItems(tx.Table("boxes").Select("items.*").Joins("JOIN items ON boxes.id = items.box_id").Order("items.id"))
		}},
		{"ordered by position", "box:3", false, func(tx *gorm.DB) ([]int, error) { return findItems(tx.Select("amount", "id").Order("1").Limit(1)) }},
		{"ordered by an alias", "box:3", false, func(tx *gorm.DB) ([]int, error) {
			return findItems(tx.Select("id, ABS(amount) AS size").Order("size").Limit(1))
		}},
		{"offset", "box:2", false, func(tx *gorm.DB) ([]int, error) { return findItems(tx.Order("id").Offset(2).Limit(1)) }},
		{"distinct", all, true, func(tx *gorm.DB) ([]int, error) { return scanItems(tx.Distinct("box_id").Order("box_id").Limit(2)) }},
		{"sum", all, true, func(tx *gorm.DB) ([]int, error) { return scanItems(tx.Select("SUM(amount)").Limit(1)) }},
		{"sum and a subquery", "box:1", true, func(tx *gorm.DB) ([]int, error) {
			return scanItems(tx.Select("SUM(amount) + (SELECT 1)").Where("id > 0").Limit(1))
		}},
		{"group", all, true, func(tx *gorm.DB) ([]int, error) {
			return scanItems(tx.Select("box_id").Group("box_id").Order("box_id").Limit(2))
		}},
	}
	world.Each(t, func(w *world.World) {
		createItems(w)
		plain := w.Open(w)
		db, events := recordedPool(w)
		for _, r := range reads {
			if r.merges && w.Engine == testdb.Postgres {
				continue
			}
			for _, options := range []string{"", clause.LockingOptionsSkipLocked, clause.LockingOptionsNoWait} {
				w.Sub(r.name+" "+options, func(w *world.World) {
					run := func(db *gorm.DB) (got []int) {
						require.NoError(w, db.Transaction(func(tx *gorm.DB) (err error) {
							got, err = r.read(readForUpdate(tx, options))
							return err
						}))
						return got
					}
					events.Reset()
					assert.Equal(w, run(plain), run(db))
					assert.ElementsMatch(w, strings.Fields(r.locks), events.Granted())
				})
			}
		}
	}, withLimitClause...)
}

func TestBatchesKeepTheQuerysGroupsAndLimit(t *testing.T) {
	const eachBox = "JOIN boxes ON 1 = 1"
	queries := map[string]func(*gorm.DB) *gorm.DB{
		"distinct":           func(db *gorm.DB) *gorm.DB { return db.Distinct("items.*").Joins(eachBox).Limit(3) },
		"distinct in Select": func(db *gorm.DB) *gorm.DB { return db.Select("DISTINCT items.*").Joins(eachBox).Limit(3) },
		"group and limit":    func(db *gorm.DB) *gorm.DB { return db.Group("id, box_id, amount, code").Limit(3) },
		"having and offset": func(db *gorm.DB) *gorm.DB {
			return db.Group("id, box_id, amount, code").Having("MAX(amount) < 40").Offset(1)
		},
	}
	world.Each(t, func(w *world.World) {
		createItems(w)
		for name, query := range queries {
			var batch, want, got []item
			require.NoError(w, query(w.Open(w)).FindInBatches(&batch, 2, func(*gorm.DB, int) error {
				want = append(want, batch...)
				return nil
			}).Error, name)
			assert.NoError(w, applock.LockInBatches(query(w.DB), &batch, 2, func(*gorm.DB) error {
				assert.LessOrEqual(w, len(batch), 2, name)
				got = append(got, batch...)
				return nil
			}), name)
			assert.Equal(w, want, got, name)
		}
	})
}
