package oncehttp_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testweb"
	"github.com/gorm-applock/applock/once/oncehttp"
)

func TestHandlerSeesAndChangesOuterHeaders(t *testing.T) {
	s, requests := testweb.New(t, testdb.New(t, testdb.SQLite)), 0
	inner := s.Once()(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Add("Link", "handler")
		w.Header().Add("Vary", "Accept")
		w.Header().Add("Set-Cookie", "handler=1")
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Del("X-Frame-Options")
		_, _ = io.WriteString(w, w.Header().Get("X-Request-Id"))
	}))
	s.Start(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests++
		for _, name := range []string{"X-Request-Id", "Link", "Vary", "Set-Cookie", "Cache-Control", "X-Frame-Options"} {
			w.Header().Set(name, strconv.Itoa(requests))
		}
		inner.ServeHTTP(w, r)
	}))
	for i, cookies := range [][]string{{"1", "handler=1"}, {"2"}} {
		a, outer := s.Post("/", "k"), strconv.Itoa(i+1)
		require.Equal(t, "1", a.Body)
		for _, name := range []string{"Date", "Content-Length", "Content-Type", "Idempotent-Replayed"} {
			a.Header.Del(name)
		}
		require.Equal(t, http.Header{
			"X-Request-Id": {outer}, "Link": {outer, "handler"}, "Vary": {outer, "Accept"}, "Set-Cookie": cookies, "Cache-Control": {"no-store"},
		}, a.Header)
	}
}

func TestOptionalKey(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := testweb.New(t, d)
		optional, err := oncehttp.NewOptional(s.DB, oncehttp.Config{Scope: func(*http.Request) string { return "" }, MaxRequestBytes: 1, MaxResponseBytes: 1})
		require.NoError(t, err)
		handler := optional(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s.Write(r.Context(), oncehttp.Tx(r))
			_, err := io.Copy(w, r.Body)
			assert.NoError(t, err)
		}))
		s.Start(handler)
		for range 2 {
			require.Equal(t, "body", s.Post("/", "").Body)
		}
		require.Equal(t, 403, s.Post("/", "k").Status)
		require.EqualValues(t, 2, s.Effects())
		var records int64
		require.NoError(t, s.DB.Table("applock_once").Count(&records).Error)
		require.Zero(t, records)

		// A client that sends an empty key believes that it is protected.
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", nil)
		r.Header.Set("Idempotency-Key", "")
		s.Once()(handler).ServeHTTP(w, r)
		require.Equal(t, 400, w.Code)
	})
}

func TestKeyWithParameters(t *testing.T) {
	s := serve(t, testdb.New(t, testdb.SQLite), unique)
	s.post("abc").require(t, 200, false)
	for _, key := range []string{`"abc";v=1`, `"abc"; v;w=-1.5`, `"abc";s="x;\"y";t=a/b;u=?0;b=:aGk=:;d=@1;*e=%"x"`} {
		s.post(key).require(t, 200, true)
	}
	for _, key := range []string{`"abc";`, `"abc";V=1`, `"abc";v=`, `"abc";v="x`, `"abc", "d"`, `"abc";v=1,"d"`} {
		s.post(key).requireProblem(t, 400)
	}
	s.post("abc;v=1").require(t, 200, false) // a bare key is all of the value
}

func TestProblemsHaveAType(t *testing.T) {
	s := serve(t, testdb.New(t, testdb.SQLite), unique)
	s.post("k")
	const page = "https://github.com/gorm-applock/applock#"
	for kind, a := range map[string]answer{
		page + "key-missing": s.send("POST /", nil, "Tenant", "acme"),
		page + "key-invalid": s.post(`"`),
		page + "key-reused":  s.send("POST /", nil, "Tenant", "acme", "Idempotency-Key", "k"),
		"about:blank":        s.post("k", "Tenant", strings.Repeat("t", 1025)),
	} {
		require.Contains(t, a.body, `"type":"`+kind+`"`)
	}
}
