package gormx

import (
	"fmt"
	"reflect"
	"runtime"
	"strings"
)

var module = strings.TrimSuffix(reflect.TypeFor[Stack]().PkgPath(), "/internal/gormx")

// Stack is an observer's call stack. It is unresolved, because many are taken and few are shown.
type Stack []uintptr

// CurrentStack returns its caller's stack.
func CurrentStack() Stack {
	for size := 32; ; size *= 4 {
		pcs := make(Stack, size)
		if n := runtime.Callers(2, pcs); n < size {
			return pcs[:n]
		}
	}
}

// Caller finds the code that asked for the lock, as slog's program counter and as file:line.
// GORM's own utils.FileWithLineNum would stop at the plugin.
func (s Stack) Caller() (pc uintptr, place string) {
	// Frames before the root package's are observers, and one of the user's may wrap this one.
	pastObservers := false
	for frames, more := runtime.CallersFrames(s), true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		pastObservers = pastObservers || strings.HasPrefix(frame.Function, module+".")
		if pastObservers && !isPlumbing(frame) {
			return frame.PC + 1, fmt.Sprintf("%s:%d", frame.File, frame.Line) // slog wants a return address
		}
	}
	return 0, "unknown"
}

func isPlumbing(frame runtime.Frame) bool {
	in := func(prefix string) bool { return strings.HasPrefix(frame.Function, prefix) }
	if strings.HasSuffix(frame.File, "_test.go") || in(module+"/examples/") {
		return false
	}
	return in(module+".") || in(module+"/") || in("gorm.io/") || in("runtime.")
}
