package oncehttp

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/textproto"
	"net/url"
	"slices"
	"strings"
	"unicode/utf8"
)

// A client that builds a request again for its retry may spell it differently. These functions
// give all such spellings one form. What does not parse stays as it is, and so matches only
// itself. Records hold hashes of these forms, so they never change.

// These bound the work that one body can cause.
const (
	maxJSONDepth      = 64
	maxMultipartDepth = 4
)

// canonicalTarget drops the scheme and host, escapes the path in one way, and sorts the query by name.
func canonicalTarget(target string) string {
	u, err := url.ParseRequestURI(target)
	if err != nil || u.Opaque != "" {
		return target
	}
	// Segment by segment, as %2F is not a slash.
	segments := strings.Split(u.EscapedPath(), "/")
	for i, segment := range segments {
		if plain, err := url.PathUnescape(segment); err == nil {
			segments[i] = url.PathEscape(plain)
		}
	}
	path := strings.Join(segments, "/")
	if query := canonicalForm(u.RawQuery); query != "" {
		return path + "?" + query
	}
	return path
}

// canonicalForm keeps the order of one name's values.
func canonicalForm(form string) string {
	values, err := url.ParseQuery(form)
	if err != nil {
		return form
	}
	return values.Encode()
}

// canonicalBody unpacks gzip, up to limit bytes, and then goes by the media type.
func canonicalBody(header textproto.MIMEHeader, body []byte, limit int64) []byte {
	switch strings.ToLower(strings.Join(header.Values("Content-Encoding"), ",")) {
	case "", "identity":
	case "gzip", "x-gzip":
		packed, err := gzip.NewReader(bytes.NewReader(body))
		if err != nil {
			return body
		}
		plain, err := io.ReadAll(io.LimitReader(packed, limit))
		if err != nil || int64(len(plain)) == limit {
			return body
		}
		body = plain
	default:
		return body
	}
	return canonicalContent(header.Get("Content-Type"), body, 0)
}

func canonicalContent(contentType string, body []byte, depth int) []byte {
	var canonical []byte
	var ok bool
	switch mediaType, params, _ := mime.ParseMediaType(contentType); {
	case mediaType == "application/json" || strings.HasSuffix(mediaType, "+json"):
		if json.Valid(body) {
			decoder := json.NewDecoder(bytes.NewReader(body))
			decoder.UseNumber()
			canonical, ok = canonicalJSON(decoder, 0)
		}
	case mediaType == "application/x-www-form-urlencoded":
		// curl gives this type to any body, and in JSON or XML a plus is not a space.
		canonical, ok = []byte(canonicalForm(string(body))), !bytes.ContainsAny(body, "{<\"\n")
	case strings.HasPrefix(mediaType, "multipart/") && depth < maxMultipartDepth:
		canonical, ok = canonicalParts(multipart.NewReader(bytes.NewReader(body), params["boundary"]), mediaType == "multipart/form-data", depth)
	}
	if !ok {
		return body
	}
	return canonical
}

// member is a named part of a JSON object or of a multipart body.
type member struct {
	name string
	text []byte
}

// joinMembers keeps the order of members with equal names, in which the last may win.
func joinMembers(members []member, sorted bool) []byte {
	if sorted {
		slices.SortStableFunc(members, func(a, b member) int { return strings.Compare(a.name, b.name) })
	}
	texts := make([][]byte, len(members))
	for i, m := range members {
		texts[i] = m.text
	}
	return bytes.Join(texts, []byte(","))
}

// canonicalJSON reads one value of valid JSON. It sorts objects, drops white space and escapes
// strings in one way. A number keeps its digits, which a float would round.
func canonicalJSON(decoder *json.Decoder, depth int) (text []byte, ok bool) {
	token, err := decoder.Token()
	if err != nil || depth > maxJSONDepth {
		return nil, false
	}
	open, nests := token.(json.Delim)
	if !nests {
		text, err = json.Marshal(token)
		// Different invalid strings decode to the same replacement character.
		return text, err == nil && !bytes.ContainsRune(text, utf8.RuneError)
	}
	var members []member
	for decoder.More() {
		var m member
		if open == '{' {
			if m.text, ok = canonicalJSON(decoder, depth); !ok {
				return nil, false
			}
			// encoding/json takes names that differ in case for one field.
			m.name, m.text = strings.ToLower(strings.ToUpper(string(m.text))), append(m.text, ':')
		}
		value, ok := canonicalJSON(decoder, depth+1)
		if !ok {
			return nil, false
		}
		m.text = append(m.text, value...)
		members = append(members, m)
	}
	shut, err := decoder.Token()
	return fmt.Appendf(nil, "%v%s%v", open, joinMembers(members, open == '{'), shut), err == nil
}

// canonicalParts lists the headers and content of each part, without the boundary.
func canonicalParts(reader *multipart.Reader, isForm bool, depth int) (text []byte, ok bool) {
	var members []member
	for {
		part, err := reader.NextPart()
		if err == io.EOF { //nolint:errorlint // a wrapped one means that the last boundary is missing
			return joinMembers(members, isForm), len(members) > 0
		} else if err != nil {
			return nil, false
		}
		content, err := io.ReadAll(part)
		if err != nil {
			return nil, false
		}
		if part.FileName() == "" { // a file is its bytes
			content = canonicalContent(part.Header.Get("Content-Type"), content, depth+1)
		}
		header := url.Values{}
		for name, values := range part.Header {
			for _, value := range values {
				if name == "Content-Type" || name == "Content-Disposition" {
					value = canonicalParameters(value)
				}
				header.Add(name, value)
			}
		}
		header.Del("Content-Length")
		members = append(members, member{part.FormName(), fmt.Appendf(nil, "%s\n%d\n%s", header.Encode(), len(content), content)})
	}
}

// canonicalParameters spells a header such as Content-Type in one way, without a boundary.
func canonicalParameters(value string) string {
	kind, params, err := mime.ParseMediaType(value)
	if err != nil {
		return value
	}
	delete(params, "boundary")
	if charset, ok := params["charset"]; ok {
		params["charset"] = strings.ToLower(charset)
	}
	return fmt.Sprintf("%s %q", kind, params) // fmt sorts a map
}
