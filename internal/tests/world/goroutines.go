package world

import (
	"runtime"
	"sync"
)

// Start calls run on a goroutine of its own.
func Start(run func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- run() }()
	return done
}

// InParallel calls run on n goroutines, and waits for them.
func InParallel(n int, run func(worker int)) {
	var workers sync.WaitGroup
	for worker := range n {
		workers.Go(func() { run(worker) })
	}
	workers.Wait()
}

// Ending is how a call ended. The zero value is runtime.Goexit.
type Ending struct {
	Returned bool
	Panicked any
}

// EndingOf runs call on a goroutine of its own, which it may end.
func EndingOf(call func()) (e Ending) {
	InParallel(1, func(int) {
		defer func() { e.Panicked = recover() }()
		call()
		e.Returned = true
	})
	return e
}

// Exits are the ways to leave a function without returning, by the ending that each gives.
var Exits = map[Ending]func(){{Panicked: ErrBoom}: func() { panic(ErrBoom) }, {}: runtime.Goexit}
