package httpx

import (
	"fmt"
	"net/http"
	"slices"
)

// Response is a handler's answer. oncehttp stores it as JSON, so its fields never change.
type Response struct {
	Status int `json:"status"`
	// Header has what the handler changed in the headers of outer middleware. A name without values
	// was deleted. Values are bytes because JSON would change text that is not UTF-8.
	Header map[string][][]byte `json:"header"`
	Body   []byte              `json:"body"`
	// Added names the headers whose values follow those of outer middleware.
	Added []string `json:"added,omitempty"`
}

// Send writes the response over the headers that outer middleware has set.
func (resp Response) Send(w http.ResponseWriter) {
	resp.setHeaders(w.Header())
	w.WriteHeader(resp.Status)
	_, _ = w.Write(resp.Body) // a client that has gone can retry
}

func (resp Response) setHeaders(header http.Header) {
	for name, values := range resp.Header {
		// Vary only grows, as a cache would otherwise mix up what outer middleware tells apart.
		if name != "Vary" && !slices.Contains(resp.Added, name) {
			header[name] = nil
		}
		for _, value := range values {
			header[name] = append(header[name], string(value))
		}
	}
}

// buffer holds a response back. It cannot flush or hijack, as nothing may reach the client
// before the commit.
type buffer struct {
	// outer is as outer middleware left it, and header is the handler's copy.
	outer, header http.Header
	response      Response
	size, limit   int64
}

func (b *buffer) Header() http.Header { return b.header }

func (b *buffer) WriteHeader(status int) {
	if status < 100 || status > 999 {
		// net/http would panic too, but only after the commit.
		panic(fmt.Sprintf("applock: invalid WriteHeader code %d", status))
	}
	if b.response.Status != 0 || status < http.StatusOK {
		return
	}
	b.response.Status, b.response.Header = status, map[string][][]byte{}
	for name := range b.outer {
		if _, kept := b.header[name]; !kept {
			b.record(name, nil)
		}
	}
	for name, values := range b.header {
		outer, inherited := b.outer[name]
		switch {
		case inherited && slices.Equal(values, outer) && name != "Content-Type": // the type belongs to the body
		case len(outer) > 0 && len(values) > len(outer) && slices.Equal(values[:len(outer)], outer):
			b.response.Added = append(b.response.Added, name)
			b.record(name, values[len(outer):])
		default:
			b.record(name, values)
		}
	}
}

func (b *buffer) record(name string, values []string) {
	switch http.CanonicalHeaderKey(name) {
	case "Connection", "Keep-Alive", "Trailer", "Transfer-Encoding", "Upgrade":
		return // these describe one connection
	case "Set-Cookie": // never stored, so not counted
	default:
		for _, value := range values {
			b.size += int64(len(name) + len(value))
		}
	}
	recorded := make([][]byte, len(values))
	for i, value := range values {
		recorded[i] = []byte(value)
	}
	b.response.Header[name] = recorded
}

func (b *buffer) Write(p []byte) (int, error) {
	b.size += int64(len(p))
	if err := b.settle(); err != nil {
		return 0, err
	}
	b.response.Body = append(b.response.Body, p...)
	return len(p), nil
}

// settle fixes the status and headers, and fails once the response is over the limit.
func (b *buffer) settle() error {
	b.WriteHeader(http.StatusOK)
	if b.size > b.limit {
		return fmt.Errorf("applock: the response is over Config.MaxResponseBytes, %d", b.limit)
	}
	return nil
}
