package acquire

import (
	"context"
	"math/rand/v2"
	"time"
)

// Backoff is a pause that doubles with each failure, from First up to Limit.
type Backoff struct{ First, Limit time.Duration }

// Delay is the pause after so many failures in a row. Up to half of it is taken off at random.
func (b Backoff) Delay(failures int) time.Duration {
	delay := b.First
	for ; failures > 1 && delay < b.Limit; failures-- {
		delay += min(delay, b.Limit-delay)
	}
	return delay - rand.N(delay/2+1)
}

// Sleep reports whether d has passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
