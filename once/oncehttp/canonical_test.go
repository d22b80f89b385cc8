package oncehttp

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"math"
	"mime/multipart"
	"net/textproto"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Two requests are taken for one if their canonical forms are equal. That is safe as long as each
// form means to a handler what its request means.
func FuzzRequestComparison(f *testing.F) {
	const jsonType, formType = "application/json", "application/x-www-form-urlencoded"
	f.Add("/a/%7Eb%2Fc?y=1&x=2&y=+", jsonType, []byte(` {"b":[1.0,"\u00e9"],"a":null,"A":1e400,"b":{}}`))
	f.Add("http://host/p?%zz", jsonType, []byte(`{"k":1,"\u212a":2,"K":"\ud800"}`))
	f.Add("/?a;b", formType, []byte("b=%7e&a=x+y&b"))
	f.Add("*", "multipart/form-data; boundary=b", []byte("--b\r\nContent-Disposition: form-data; name=n\r\n\r\n1\r\n--b--\r\n"))
	f.Fuzz(func(t *testing.T, target, contentType string, body []byte) {
		if u, err := url.ParseRequestURI(target); err == nil && strings.HasPrefix(u.Path, "/") {
			canonical, err := url.ParseRequestURI(canonicalTarget(target))
			require.NoError(t, err)
			require.Equal(t, u.Path, canonical.Path)
			require.Equal(t, strings.Count(u.EscapedPath(), "/"), strings.Count(canonical.EscapedPath(), "/"), "an escaped slash is no separator")
			require.Equal(t, u.Query(), canonical.Query())
		}

		original := bytes.Clone(body)
		canonical := canonicalBody(textproto.MIMEHeader{"Content-Type": {contentType}}, body, 1<<20)
		require.Equal(t, original, body, "the handler reads the body afterwards")
		var packed bytes.Buffer
		packer := gzip.NewWriter(&packed)
		_, err := packer.Write(body)
		require.NoError(t, errors.Join(err, packer.Close()))
		unpacked := canonicalBody(textproto.MIMEHeader{"Content-Type": {contentType}, "Content-Encoding": {"gzip"}}, packed.Bytes(), math.MaxInt64)
		require.Equal(t, string(canonical), string(unpacked))
		switch {
		case contentType == jsonType && json.Valid(body):
			require.Equal(t, decoded(t, body), decoded(t, canonical))
			var indented bytes.Buffer
			require.NoError(t, json.Indent(&indented, body, "", " "))
			if respelled := canonicalContent(jsonType, indented.Bytes(), 0); !bytes.Equal(canonical, body) {
				require.Equal(t, canonical, respelled)
			}
		case contentType == jsonType:
			require.Equal(t, body, canonical)
		case contentType == formType:
			want, wantErr := url.ParseQuery(string(body))
			got, gotErr := url.ParseQuery(string(canonical))
			require.Equal(t, want, got)
			require.Equal(t, wantErr, gotErr)
		}
	})
}

// FuzzFormComparison checks that two multipart forms are one if their fields are, whatever their boundaries.
func FuzzFormComparison(f *testing.F) {
	f.Add("a", "b", "a", "b")
	f.Add("a", "b", "ab", "")
	f.Add("1,", "\r\n", "1", ",\r\n")
	f.Fuzz(func(t *testing.T, a1, b1, a2, b2 string) {
		if strings.Contains(a1+b1+a2+b2, "--") {
			t.Skip()
		}
		canonical := func(boundary, a, b string) string {
			var body bytes.Buffer
			form := multipart.NewWriter(&body)
			require.NoError(t, errors.Join(form.SetBoundary(boundary), form.WriteField("a", a), form.WriteField("b", b), form.Close()))
			return string(canonicalContent(form.FormDataContentType(), body.Bytes(), 0))
		}
		require.Equal(t, a1 == a2 && b1 == b2, canonical("one", a1, b1) == canonical("two", a2, b2))
	})
}

func decoded(t *testing.T, text []byte) (value any) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	require.NoError(t, decoder.Decode(&value))
	return value
}
