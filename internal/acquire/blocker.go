package acquire

import (
	"fmt"
	"path"
	"reflect"
	"runtime"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// stack is where a holder asked for its first lock. It is resolved only if an error's text needs it.
type stack [24]uintptr

var module = path.Dir(path.Dir(reflect.TypeFor[stack]().PkgPath()))

// capture walks no further than a direct call needs, unless that ends inside GORM or this module:
// each frame costs about 0.1 µs.
func (s *stack) capture() {
	const own, direct = 3, 9
	if runtime.Callers(own, s[:direct]) == direct && isPlumbing(runtime.FuncForPC(s[direct-1]-1).Name()) {
		runtime.Callers(own+direct, s[direct:])
	}
}

func isPlumbing(function string) bool {
	rest, ours := strings.CutPrefix(function, module)
	ours = ours && (strings.HasPrefix(rest, ".") || strings.HasPrefix(rest, "/") && !strings.HasPrefix(rest, "/examples/"))
	return ours || strings.HasPrefix(function, "gorm.io/")
}

// caller is the first file and line that is neither this module's nor GORM's.
func (s stack) caller() string {
	for frames, more := runtime.CallersFrames(s[:]), true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		plumbing := isPlumbing(frame.Function) || strings.HasPrefix(frame.Function, "runtime.")
		if frame.File != "" && (!plumbing || strings.HasSuffix(frame.File, "_test.go")) {
			return fmt.Sprintf("%s:%d", frame.File, frame.Line)
		}
	}
	return "an unknown caller"
}

// blockedError adds a holder in this process to the error of a wait that ran out.
type blockedError struct {
	error
	stack stack
	age   time.Duration
}

func (e blockedError) Error() string {
	return fmt.Sprintf("%v: held in this process for %s by %s", e.error, e.age.Round(time.Millisecond), e.stack.caller())
}

func (e blockedError) Unwrap() error { return e.error }

// withBlocker adds to err the pool's oldest holder that keeps l out, if there is one.
func (a *Attempt) withBlocker(l lock.Lock, err error) error {
	found := blockedError{error: err, age: -1}
	for known, open := range a.holders.Range {
		h := known.(*Holder)
		if since, blocks := h.blocks(l); blocks && h != a.asker && time.Since(since) > found.age && open.(func() bool)() {
			found.stack, found.age = h.stack, time.Since(since)
		}
	}
	if found.age < 0 {
		return err
	}
	return found
}

func (h *Holder) blocks(l lock.Lock) (since time.Time, _ bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	e := h.Pool.Engine
	g, held := h.grants[l.Key]
	return h.since, h.id != 0 && (held && !e.Effective(g.Mode).Compatible(e.Effective(l.Mode)) || engine.Is[engine.Embedded](e))
}
