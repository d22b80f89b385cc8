package applock_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// roundTrips is the least of a few runs, which leaves out a new connection's set-up and an idle one's ping.
func roundTrips(w *world, proxy *testdb.Proxy, run func() error) int64 {
	least := int64(1 << 30)
	for range 4 {
		before := proxy.RoundTrips()
		require.NoError(w, run())
		least = min(least, proxy.RoundTrips()-before)
	}
	return least
}

func TestExtraRoundTrips(t *testing.T) {
	each(t, func(w *world) {
		w.createCounter()
		w.createModels()
		w.Wrap = nil
		w, proxy := w.proxied()
		bare := w.Open(w)
		count := func(run func() error) int64 { return roundTrips(w, proxy, run) }
		release := map[testdb.Engine]int64{testdb.MySQL: 1}[w.Engine]

		unlocked := count(func() error { return bare.Transaction(increment) })
		for _, n := range []int{1, 2, 1000} {
			locked := count(func() error { return applock.WithAppLocks(w.db, numbered(n), increment) })
			assert.Equal(w, 1+release, locked-unlocked, "%d names", n)
		}

		amount := 0
		for name, c := range map[string]struct {
			extra int64
			write func(*gorm.DB) *gorm.DB
		}{
			"no lock":        {0, func(db *gorm.DB) *gorm.DB { return db.Model(&counter{ID: 1}).Update("total", 1) }},
			"no name":        {0, func(db *gorm.DB) *gorm.DB { amount++; return db.Create(&line{ID: 100 + amount}) }},
			"scope":          {1 + release, func(db *gorm.DB) *gorm.DB { return scopedIfInstalled(db).Model(&counter{ID: 1}).Update("total", 1) }},
			"trusted key":    {1 + release, func(db *gorm.DB) *gorm.DB { return db.Model(invoiceNo(1)).Where("status <> 'x'").Update("status", "a") }},
			"trusted keys":   {1 + release, func(db *gorm.DB) *gorm.DB { return db.Delete(&invoice{}, []int{7, 8, 9}) }},
			"current values": {2 + release, func(db *gorm.DB) *gorm.DB { amount++; return db.Save(&line{1, ptr(1), amount}) }},
			"conditional":    {3 + release, func(db *gorm.DB) *gorm.DB { return db.Model(&line{}).Where("amount > ?", 0).Update("amount", 1) }},
		} {
			extra := count(func() error { return c.write(w.db).Error }) - count(func() error { return c.write(bare).Error })
			assert.Equal(w, c.extra, extra, name)
		}
	}, servers...)
}

func scopedIfInstalled(db *gorm.DB) *gorm.DB {
	if len(db.Plugins) == 0 {
		return db
	}
	return db.Scopes(applock.Lock("a"))
}
