package gormx

import (
	"fmt"
	"reflect"
	"runtime"
	"strings"
)

var module = strings.TrimSuffix(reflect.TypeFor[Stack]().PkgPath(), "/internal/gormx")

// Stack is a call stack. It is unresolved, because many are taken and few are shown.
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
func (s Stack) Caller() (pc uintptr, place string) { return s.find(false) }

// Place is Caller's file:line for a stack that was taken inside the plugin, and so has no observers.
func (s Stack) Place() string {
	_, place := s.find(true)
	return place
}

// find skips the frames before the root package's, unless pastObservers: one of the user's
// observers may wrap one of ours.
func (s Stack) find(pastObservers bool) (pc uintptr, place string) {
	for frames, more := runtime.CallersFrames(s), true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		pastObservers = pastObservers || strings.HasPrefix(frame.Function, module+".")
		if pastObservers && frame.File != "" && !isPlumbing(frame) {
			return frame.PC + 1, fmt.Sprintf("%s:%d", frame.File, frame.Line) // slog wants a return address
		}
	}
	return 0, "unknown"
}

func isPlumbing(frame runtime.Frame) bool {
	in := func(prefix string) bool { return strings.HasPrefix(frame.Function, prefix) }
	if strings.HasSuffix(frame.File, "_test.go") || in(module+"/examples/") || in(module+"/applockhttp.") { // whose caller is only the server's loop
		return false
	}
	return in(module+".") || in(module+"/") || in("gorm.io/") || in("runtime.")
}

// calledFrom looks for a frame among those of the call into GORM that led here.
func calledFrom(match func(runtime.Frame) bool) bool {
	inGORM := false
	for frames, more := runtime.CallersFrames(CurrentStack()), true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		switch {
		case !strings.HasPrefix(frame.Function, "gorm.io/gorm."):
			more = more && !inGORM
		case match(frame):
			return true
		default:
			inGORM = true
		}
	}
	return false
}

// BeginsBatches reports whether the running BeginTx is that of CreateInBatches, which looks like any
// caller's Transaction.
func BeginsBatches() bool {
	return calledFrom(func(frame runtime.Frame) bool { return frame.Function == "gorm.io/gorm.(*DB).CreateInBatches" })
}
