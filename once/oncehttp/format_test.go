package oncehttp_test

import (
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

type row struct {
	OpKey, RequestHash, Result []byte
	Resource, OpID             string
}

func (s *service) rows() (rows []row) {
	require.NoError(s.t, s.db.Raw("SELECT op_key, resource, op_id, request_hash, result FROM applock_once ORDER BY op_id").Scan(&rows).Error)
	return rows
}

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
		released := s.rows()

		a := s.post("a b").require(t, 201, true)
		require.Equal(t, "/payments/1", a.header.Get("Location"))
		require.Equal(t, "paid", a.body)
		require.Zero(t, s.effects())

		require.NoError(t, s.db.Exec("DELETE FROM applock_once").Error)
		s.post("a b").require(t, 201, false)
		require.Equal(t, released, s.rows())
	})
}

// The rows are as release ff9a79f stores them, with the canonical fingerprint that it added.
func TestStoredFormatWithCanonicalRequests(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		d.RunScript(t, "../testdata/v1."+string(d.Engine)+".sql")
		d.RunScript(t, "testdata/v2.rows.sql")
		s := serve(t, d, refuse)
		released := s.rows()
		require.Len(t, released, len(recordedRequests))
		for key, spellings := range recordedRequests {
			for _, request := range spellings {
				a := s.spell(key, request).require(t, 402, true)
				require.Equal(t, "no\xff", a.body)
				require.Equal(t, []string{"Origin", "Accept"}, a.header["Vary"])
				require.Equal(t, []string{"a", "\xe9"}, a.header["X-Values"])
			}
		}
		require.Zero(t, s.effects())

		require.NoError(t, s.db.Exec("DELETE FROM applock_once").Error)
		for key, spellings := range recordedRequests {
			s.spell(key, spellings[0]).require(t, 402, false)
		}
		require.Equal(t, released, s.rows())
	})
}

// recordedRequests has, for each key, the request that was stored and another spelling of it.
var recordedRequests = map[string][2]spelling{
	"json":  {asJSON(`{"b": 1.0, "a": "<"}`), asJSON(`{"a":"<","b":1.0}`)},
	"form":  {asForm("b=%7e&a=x+y"), asForm("a=x%20y&b=~")},
	"parts": {asParts("one", "name=n\n1"), asParts("two", "name=\"n\"\n1")},
	"query": {{target: "p?a=1&b=2"}, {target: "p?b=2&a=1"}},
}

func refuse(w http.ResponseWriter, _ *http.Request) {
	w.Header()["X-Values"] = []string{"a", "\xe9"}
	w.Header().Set("Vary", "Accept")
	w.Header().Set("Set-Cookie", "session=secret")
	w.WriteHeader(http.StatusPaymentRequired)
	_, _ = io.WriteString(w, "no\xff")
}
