package txstate

// Untouched reports whether the transaction has run no statement but the plugin's own, as far as the
// wrapper has seen, and has no snapshot.
func (r *Record) Untouched() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.snapshot.used && !r.snapshot.started
}
