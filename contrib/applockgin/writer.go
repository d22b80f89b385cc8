package applockgin

import (
	"bufio"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"
)

// writer is a gin.ResponseWriter for the middleware's own. Like gin's, it lets the status change
// until the first write.
type writer struct {
	// ResponseWriter is the outer one, which serves CloseNotify and Pusher.
	gin.ResponseWriter
	w            http.ResponseWriter
	status, size int
}

const unwritten = -1

func newWriter(outer gin.ResponseWriter, w http.ResponseWriter) *writer {
	return &writer{ResponseWriter: outer, w: w, status: outer.Status(), size: unwritten}
}

func (w *writer) Header() http.Header         { return w.w.Header() }
func (w *writer) Status() int                 { return w.status }
func (w *writer) Size() int                   { return w.size }
func (w *writer) Written() bool               { return w.size != unwritten }
func (w *writer) Unwrap() http.ResponseWriter { return w.w }

func (w *writer) WriteHeader(status int) {
	if status > 0 && !w.Written() {
		w.status = status
	}
}

func (w *writer) WriteHeaderNow() {
	if !w.Written() {
		w.size = 0
		w.w.WriteHeader(w.status)
	}
}

func (w *writer) Write(p []byte) (int, error) {
	w.WriteHeaderNow()
	n, err := w.w.Write(p)
	w.size += n
	return n, err
}

func (w *writer) WriteString(s string) (int, error) { return w.Write([]byte(s)) }

// Flush sends nothing while the response is held back.
func (w *writer) Flush() {
	w.WriteHeaderNow()
	_ = http.NewResponseController(w.w).Flush()
}

func (w *writer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.w).Hijack()
	if err == nil {
		w.size = max(w.size, 0)
	}
	return conn, buffered, err
}
