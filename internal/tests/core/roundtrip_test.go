package core_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestExtraRoundTrips(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		w.CreateModels()
		w.Wrap = nil
		w, proxy := w.BehindProxy()
		bare := w.Open(w)
		count := func(run func() error) int64 { return world.RoundTrips(w, proxy, run) }
		release := map[testdb.Engine]int64{testdb.MySQL: 1}[w.Engine]

		unlocked := count(func() error { return bare.Transaction(world.Increment) })
		for _, n := range []int{1, 2, 1000} {
			locked := count(func() error { return applock.WithAppLocks(w.DB, world.Numbered(n), world.Increment) })
			assert.Equal(w, 1+release, locked-unlocked, "%d names", n)
		}

		amount := 0
		for name, c := range map[string]struct {
			extra int64
			write func(*gorm.DB) *gorm.DB
		}{
			"no lock": {0, func(db *gorm.DB) *gorm.DB { return db.Model(&world.Counter{ID: 1}).Update("total", 1) }},
			"no name": {0, func(db *gorm.DB) *gorm.DB { amount++; return db.Create(&world.Line{ID: 100 + amount}) }},
			"scope": {1 + release, func(db *gorm.DB) *gorm.DB {
				return scopedIfInstalled(db).Model(&world.Counter{ID: 1}).Update("total", 1)
			}},
			"trusted key": {1 + release, func(db *gorm.DB) *gorm.DB {
				return db.Model(world.InvoiceNo(1)).Where("status <> 'x'").Update("status", "a")
			}},
			"trusted keys": {1 + release, func(db *gorm.DB) *gorm.DB { return db.Delete(&world.Invoice{}, []int{7, 8, 9}) }},
			"current values": {2 + release, func(db *gorm.DB) *gorm.DB {
				amount++
				return db.Save(&world.Line{ID: 1, InvoiceID: world.Ptr(1), Amount: amount})
			}},
			"conditional": {3 + release, func(db *gorm.DB) *gorm.DB { return db.Model(&world.Line{}).Where("amount > ?", 0).Update("amount", 1) }},
		} {
			extra := count(func() error { return c.write(w.DB).Error }) - count(func() error { return c.write(bare).Error })
			assert.Equal(w, c.extra, extra, name)
		}
	}, world.Servers...)
}

func scopedIfInstalled(db *gorm.DB) *gorm.DB {
	if len(db.Plugins) == 0 {
		return db
	}
	return db.Scopes(applock.Lock("a"))
}
