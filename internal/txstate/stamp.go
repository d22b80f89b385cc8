package txstate

import "math/rand/v2"

// Stamp is a random positive number by which the transaction can tell the rows that it has written.
// It leaves room to count on from it. A nil record has a new one each time.
func (r *Record) Stamp() int64 {
	stamp := 1 + rand.Int64N(1<<62)
	if r == nil {
		return stamp
	}
	r.stamp.CompareAndSwap(0, stamp)
	return r.stamp.Load()
}
