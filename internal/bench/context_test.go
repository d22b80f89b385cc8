package bench

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

type plainRow struct{ ID, N int }

// BenchmarkJoinContext runs statements under a context that has no transaction, with the option and without.
func BenchmarkJoinContext(b *testing.B) {
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL} {
		for name, statement := range map[string]func(*gorm.DB) *gorm.DB{
			"read":  func(db *gorm.DB) *gorm.DB { return db.Take(&plainRow{}, 1) },
			"write": func(db *gorm.DB) *gorm.DB { return db.Model(&plainRow{ID: 1}).Update("n", 1) },
		} {
			for option, opts := range map[string][]applock.Option{"without": nil, "with": {applock.JoinContext()}} {
				b.Run(fmt.Sprint(e, "/", name, "/", option), func(b *testing.B) {
					d, proxy := testdb.New(b, e).Proxied(b)
					db := d.Open(b)
					require.NoError(b, errors.Join(db.Use(applock.New(opts...)), db.AutoMigrate(&plainRow{}), db.Create(&plainRow{ID: 1}).Error))
					db = db.WithContext(b.Context())
					require.NoError(b, statement(db).Error)
					before := proxy.RoundTrips()
					b.ReportAllocs()
					for b.Loop() {
						require.NoError(b, statement(db).Error)
					}
					b.ReportMetric(float64(proxy.RoundTrips()-before)/float64(b.N), "trips/op")
				})
			}
		}
	}
}
