package connector

import "sync"

// Failures remembers whether a transaction has had an error that may have rolled it back.
type Failures struct {
	mu sync.Mutex
	// last gives such an error of the last statement, whose rows may still be open.
	last    func() error
	suspect error
}

// Suspect notes such an error. A nil one changes nothing.
func (f *Failures) Suspect(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.suspect == nil {
		f.suspect = err
	}
}

// Next notes a statement whose error, which may come with its rows, last will give. It returns the
// first error of those before it. A nil last only asks.
func (f *Failures) Next(last func() error) error {
	f.mu.Lock()
	f.last, last = last, f.last
	f.mu.Unlock()
	if last != nil {
		f.Suspect(last()) // unlocked, as rows may wait for a driver's call that waits for mu
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.suspect
}
