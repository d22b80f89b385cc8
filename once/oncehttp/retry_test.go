package oncehttp_test

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/once"
)

// spelling is a request as one client writes it.
type spelling struct{ target, contentType, encoding, body string }

func (s *service) spell(key string, r spelling) answer {
	return s.send("POST /"+r.target, strings.NewReader(r.body), "Tenant", "acme", "Idempotency-Key", key, "Content-Type", r.contentType, "Content-Encoding", r.encoding)
}

func asJSON(body string) spelling { return spelling{contentType: "application/json", body: body} }

func asForm(body string) spelling {
	return spelling{contentType: "application/x-www-form-urlencoded", body: body}
}

// asParts takes each part as its disposition's parameters, a line break and its content.
func asParts(boundary string, parts ...string) spelling {
	var body string
	for _, part := range parts {
		params, content, _ := strings.Cut(part, "\n")
		body += fmt.Sprintf("--%s\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n", boundary, params, content)
	}
	return spelling{contentType: "multipart/form-data; boundary=" + boundary, body: body + "--" + boundary + "--\r\n"}
}

func zipped(t *testing.T, r spelling, at int64) spelling {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	w.ModTime = time.Unix(at, 0)
	_, err := w.Write([]byte(r.body))
	require.NoError(t, err)
	require.NoError(t, w.Close())
	r.encoding, r.body = "gzip", packed.String()
	return r
}

func TestRespelledRetryIsReplayed(t *testing.T) {
	const file = "name=\"f\"; filename=\"a.txt\"\nbytes"
	nested := func(outer, inner string) spelling {
		files := asParts(inner, file)
		return asParts(outer, "name=n\rContent-Type: "+files.contentType+"\n"+files.body)
	}
	crlf := func(r spelling) spelling {
		r.body = strings.ReplaceAll(r.body, "\rContent-Type", "\r\nContent-Type")
		return r
	}
	pairs := map[string][2]spelling{
		"boundary":        {asParts("one", "name=\"n\"\n1", file), asParts("two", "name=\"n\"\n1", file)},
		"order of parts":  {asParts("one", "name=\"n\"\n1", file), asParts("two", file, "name=n\n1")},
		"nested boundary": {crlf(nested("one", "three")), crlf(nested("two", "four"))},
		"JSON":            {asJSON(`{"a":1,"b":[{"c":"é/","d":null}]}`), {contentType: "Application/JSON; charset=utf-8", body: ` {"b": [{"d": null, "c": "\u00e9\/"}], "a": 1}` + "\n"}},
		"form":            {asForm("a=x+y&b=%7e"), asForm("b=~&a=x%20y")},
		"query":           {{target: "p?a=1&b=x+y"}, {target: "p?b=x%20y&a=1"}},
		"path":            {{target: "%7Ea/%c3%a9"}, {target: "~a/%C3%A9?"}},
		"gzip":            {zipped(t, asJSON(`{"a":1}`), 1), zipped(t, asJSON(`{"a": 1}`), 2)},
		"gzip or not":     {zipped(t, spelling{body: "text"}, 1), {body: "text"}},
	}
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := serve(t, d, unique)
		for name, pair := range pairs {
			for i := range pair {
				t.Log(name, i)
				key := fmt.Sprint(name, i)
				first := s.spell(key, pair[i]).require(t, 200, false)
				require.Equal(t, first.body, s.spell(key, pair[1-i]).require(t, 200, true).body)
				s.spell(key, pair[i]).require(t, 200, true)
			}
		}
		require.EqualValues(t, 2*len(pairs), s.effects())
		s.post("twice", "Idempotency-Key", "twice").require(t, 200, false)
		s.post("twice").require(t, 200, true)
	})
}

func TestAnotherRequestIsNeverTakenForARetry(t *testing.T) {
	cut := func(r spelling) spelling {
		r.body = strings.TrimSuffix(r.body, "\r\n--b--\r\n")
		return r
	}
	deep := func(inner string) spelling {
		return asJSON(strings.Repeat("[", 100) + inner + strings.Repeat("]", 100))
	}
	s := serve(t, testdb.New(t, testdb.SQLite), unique)
	for name, pair := range map[string][2]spelling{
		"large number":      {asJSON(`9007199254740993`), asJSON(`9007199254740992`)},
		"number or string":  {asJSON(`[1]`), asJSON(`["1"]`)},
		"array order":       {asJSON(`[1,2]`), asJSON(`[2,1]`)},
		"repeated name":     {asJSON(`{"a":1,"a":2}`), asJSON(`{"a":2,"a":1}`)},
		"name in two cases": {asJSON(`{"a":1,"A":2}`), asJSON(`{"A":2,"a":1}`)},
		"invalid text":      {asJSON(`"\ud800"`), asJSON(`"\ud801"`)},
		"invalid bytes":     {asJSON("\"\xfe\""), asJSON("\"\xff\"")},
		"second document":   {asJSON(`{} 1`), asJSON(`{} 2`)},
		"deep":              {deep("1"), deep("2")},
		"not JSON":          {{body: `{"a": 1}`}, {body: `{"a":1}`}},
		"JSON as a form":    {asForm(`{"to":"a+b"}`), asForm(`{"to":"a b"}`)},
		"order of values":   {asForm("a=1&a=2"), asForm("a=2&a=1")},
		"bad escape":        {asForm("a=%zz"), asForm("a=%yy")},
		"semicolon":         {{target: "?a=1;b"}, {target: "?a=2;b"}},
		"escaped slash":     {{target: "a%2Fb"}, {target: "a/b"}},
		"content":           {asParts("b", "name=n\n1"), asParts("c", "name=n\n2")},
		"file name":         {asParts("b", "name=n; filename=\"x/a\"\n1"), asParts("c", "name=n; filename=\"y/a\"\n1")},
		"order of files":    {asParts("b", "name=n\n1", "name=n\n2"), asParts("b", "name=n\n2", "name=n\n1")},
		"cut short":         {asParts("b", "name=n\n1"), cut(asParts("b", "name=n\n1"))},
		"past the limit":    {zipped(t, spelling{body: strings.Repeat("x", 2000) + "1"}, 1), zipped(t, spelling{body: strings.Repeat("x", 2000) + "2"}, 1)},
	} {
		t.Run(name, func(t *testing.T) {
			s.spell(name, pair[0]).require(t, 200, false)
			s.spell(name, pair[1]).requireProblem(t, 422)
			s.spell(name, pair[0]).require(t, 200, true)
		})
	}
}

// Release 27e5a04 compares the hash of the bytes, and ignores what else the result has. The
// canonical form is stored too, so it must never change.
func TestRespelledRecordKeepsItsFormat(t *testing.T) {
	s := serve(t, testdb.New(t, testdb.SQLite), func(http.ResponseWriter, *http.Request) {})
	for key, c := range map[string]struct {
		request   spelling
		canonical string
	}{
		"json":  {asJSON(`{"b": 1.0, "a": "<"}`), `{"a":"\u003c","b":1.0}`},
		"parts": {asParts("b", "name=n\n1"), "Content-Disposition=form-data+map%5B%22name%22%3A%22n%22%5D\n1\n1"},
	} {
		s.spell(key, c.request).require(t, 200, false)
		op := once.Op{Resource: "!idempotency:acme:" + key, ID: key, Request: hashOf("POST /\n" + c.request.body)}
		stored, found, err := once.Peek[struct{ Canonical []byte }](s.db, once.DefaultTable, op)
		require.NoError(t, err)
		require.True(t, found)
		require.Equal(t, hashOf("POST /\n"+c.canonical), stored.Canonical)
	}
}

func hashOf(text string) []byte {
	sum := sha256.Sum256([]byte(text))
	return sum[:]
}

func TestTryLaterIsNotStored(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := serve(t, d, func(w http.ResponseWriter, r *http.Request) {
			status, later := strings.CutSuffix(r.Header.Get("How"), " later")
			if later {
				w.Header()["retry-after"] = []string{"5"}
			}
			code, _ := strconv.Atoi(status)
			w.WriteHeader(code)
		})
		for how, final := range map[string]bool{
			"408": false, "421": false, "423": false, "425": false, "429": false, "403 later": false, "409 later": false, "413 later": false,
			"400": true, "409": true, "202 later": true, "303 later": true,
		} {
			status, _ := strconv.Atoi(how[:3])
			before := s.effects()
			a := s.post(how, "How", how).require(t, status, false)
			require.Equal(t, len(how) > 3, a.header.Get("Retry-After") == "5")
			if !final {
				status = 201
			}
			s.post(how, "How", "201").require(t, status, final)
			require.Equal(t, before+1, s.effects(), how)
		}
	})
}
