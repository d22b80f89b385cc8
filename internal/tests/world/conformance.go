package world

import (
	"reflect"
	"testing"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// Conformance runs each method of cases, a func(*World), on every engine and kind of pool.
func Conformance(t *testing.T, cases any) {
	t.Parallel()
	suite := reflect.ValueOf(cases)
	for i := range suite.NumMethod() {
		test := suite.Method(i).Interface().(func(*World))
		t.Run(suite.Type().Method(i).Name, func(t *testing.T) {
			Each(t, test)
			t.Run("connector", func(t *testing.T) { EachWithConnector(t, test) })
			t.Run("pgbouncer", func(t *testing.T) {
				NeedsFull(t)
				t.Parallel()
				test(New(t, testdb.New(t, testdb.Postgres).Bounced(t)))
			})
			t.Run("connector-pgbouncer", func(t *testing.T) {
				NeedsFull(t)
				t.Parallel()
				d := testdb.New(t, testdb.Postgres).Bounced(t)
				d.Wrap = applock.Connector
				test(New(t, d))
			})
			t.Run("connector-prepared", func(t *testing.T) {
				NeedsFull(t)
				EachWithConnector(t, func(w *World) {
					w.DB = w.Configured(&gorm.Config{PrepareStmt: true})
					test(w)
				})
			})
		})
	}
}
