package acquire

import "testing"

// BenchmarkNoteHolder is what an uncontended lock pays so that a timeout can name it, at worst:
// under a stack that is deeper than what is kept.
func BenchmarkNoteHolder(b *testing.B) {
	var descend func(depth int)
	descend = func(depth int) {
		if depth > 0 {
			descend(depth - 1)
			return
		}
		for b.Loop() {
			kept = new(stack)
			kept.capture()
		}
	}
	descend(2 * len(stack{}))
}

var kept *stack
