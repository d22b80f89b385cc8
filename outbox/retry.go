package outbox

import (
	"fmt"
	"time"
)

// advice is a handler's error that says what the relay should do next.
type advice struct {
	err       error
	permanent bool
	delay     time.Duration
}

func (a *advice) Error() string { return fmt.Sprint(a.err) }

func (a *advice) Unwrap() error { return a.err }

// Permanent marks a handler's error as one that no further attempt can mend, so that the message
// is a dead letter at once. It may be wrapped. Permanent(nil) is nil, which means delivered.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &advice{err: err, permanent: true}
}

// RetryAfter marks a handler's error so that the next attempt waits for d, in place of [Backoff].
// The failure counts towards [MaxAttempts]. It may be wrapped. If err is nil it returns nil, which
// means delivered.
func RetryAfter(err error, d time.Duration) error {
	if err == nil {
		return nil
	}
	return &advice{err: err, delay: max(d, 0)}
}
