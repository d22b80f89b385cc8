package oncehttp

import (
	"fmt"
	"net/http"
)

// response is the stored form of an answer. Header values are bytes because JSON would
// change text that is not UTF-8.
type response struct {
	Status int                 `json:"status"`
	Header map[string][][]byte `json:"header"`
	Body   []byte              `json:"body"`
	// Canonical is the request's canonical fingerprint, unless that is the one in Op.Request.
	Canonical []byte `json:"canonical,omitempty"`
}

// final reports whether the answer settles its key, rather than asks the client to try again.
func (resp response) final() bool {
	switch resp.Status {
	case http.StatusRequestTimeout, http.StatusMisdirectedRequest, http.StatusLocked, http.StatusTooEarly, http.StatusTooManyRequests:
		return false
	}
	for name, values := range resp.Header {
		// On a 202 or a redirect it says when to ask for the result of work that was accepted.
		if resp.Status >= http.StatusBadRequest && len(values) > 0 && http.CanonicalHeaderKey(name) == "Retry-After" {
			return false
		}
	}
	return resp.Status < http.StatusInternalServerError
}

// send writes the response over the headers that outer middleware has set, adding to
// its cookies and its Vary.
func (resp response) send(w http.ResponseWriter, cookies []string) {
	header := w.Header()
	for name, values := range resp.Header {
		if name != "Vary" {
			header[name] = nil
		}
		for _, value := range values {
			header[name] = append(header[name], string(value))
		}
	}
	for _, cookie := range cookies {
		header.Add("Set-Cookie", cookie)
	}
	w.WriteHeader(resp.Status)
	_, _ = w.Write(resp.Body) // a client that has gone can retry
}

// recorder holds a response back. It cannot flush or hijack, as nothing may reach the
// client before the commit.
type recorder struct {
	header      http.Header
	response    response
	cookies     []string
	size, limit int64
}

func newRecorder(limit int64) *recorder { return &recorder{header: http.Header{}, limit: limit} }

func (rec *recorder) Header() http.Header { return rec.header }

func (rec *recorder) WriteHeader(status int) {
	if status < 100 || status > 999 {
		// net/http would panic too, but only after the commit.
		panic(fmt.Sprintf("oncehttp: invalid WriteHeader code %d", status))
	}
	if rec.response.Status != 0 || status < http.StatusOK {
		return
	}
	rec.response.Status, rec.response.Header = status, map[string][][]byte{}
	for name, values := range rec.header {
		switch http.CanonicalHeaderKey(name) {
		case "Set-Cookie":
			rec.cookies = append(rec.cookies, values...)
		case "Connection", "Keep-Alive", "Trailer", "Transfer-Encoding", "Upgrade":
			// These describe one connection.
		default:
			stored := make([][]byte, len(values))
			for i, value := range values {
				stored[i] = []byte(value)
				rec.size += int64(len(name) + len(value))
			}
			rec.response.Header[name] = stored
		}
	}
}

func (rec *recorder) Write(p []byte) (int, error) {
	rec.size += int64(len(p))
	if err := rec.settle(); err != nil {
		return 0, err
	}
	rec.response.Body = append(rec.response.Body, p...)
	return len(p), nil
}

// settle fixes the status and headers, and fails once the response is over the limit.
func (rec *recorder) settle() error {
	rec.WriteHeader(http.StatusOK)
	if rec.size > rec.limit {
		return fmt.Errorf("oncehttp: the response is over Config.MaxResponseBytes, %d", rec.limit)
	}
	return nil
}
