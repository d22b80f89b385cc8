package once_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
	"github.com/gorm-applock/applock/once"
)

// SQL Server caches a plan for each text and list of declarations.
func TestFewPlansOnSQLServer(t *testing.T) {
	peer := tdspeer.Start(t, func(r tdspeer.Request) tdspeer.Reply {
		if r.SQL == "sp_executesql" {
			return tdspeer.Reply{Out: map[string]any{"changed": 1}}
		}
		return tdspeer.Reply{Out: map[string]any{"code": 0, "at": 0}}
	})
	db := open(t, &testdb.Database{Engine: testdb.SQLServer, DSN: peer.DSN()})
	for n := 1; n < 20_000; n += 1 + n/8 {
		text := strings.Repeat("x", n)
		_, _, err := once.Do(db, once.Op{Resource: text[:min(n, 200)], ID: text[:min(n, 4096)]}, func(*gorm.DB) (string, error) { return text, nil })
		require.NoError(t, err)
	}
	plans := map[string]bool{}
	for _, r := range peer.Requests() {
		if plan := fmt.Sprint(r.SQL, r.Declarations, r.Params["stmt"], r.Params["params"]); strings.Contains(plan, "applock_once") {
			plans[plan] = true
		}
	}
	require.Len(t, plans, 3, "one of the insert, and two of the update")
}
