package oncehttp_test

import (
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

// The row in testdata is as release 27e5a04 stores it. Never change it. The middleware must
// also write the same row, as that release may run beside this one.
func TestStoredFormat(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		d.RunScript(t, "../testdata/v1."+string(d.Engine)+".sql")
		d.RunScript(t, "testdata/v1.rows.sql")
		s := serve(t, d, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/payments/1")
			w.WriteHeader(http.StatusCreated)
			_, _ = io.WriteString(w, "paid")
		})
		stored := func() (rows []struct {
			OpKey, RequestHash, Result []byte
			Resource, OpID             string
		}) {
			require.NoError(t, s.db.Raw("SELECT op_key, resource, op_id, request_hash, result FROM applock_once").Scan(&rows).Error)
			return rows
		}
		released := stored()

		a := s.post("a b").require(t, 201, true)
		require.Equal(t, "/payments/1", a.header.Get("Location"))
		require.Equal(t, "paid", a.body)
		require.Zero(t, s.effects())

		require.NoError(t, s.db.Exec("DELETE FROM applock_once").Error)
		s.post("a b").require(t, 201, false)
		require.Equal(t, released, stored())
	})
}
