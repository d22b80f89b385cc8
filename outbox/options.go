package outbox

import (
	"fmt"
	"time"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/acquire"
)

// Option configures a [Relay]. [Relay.Run] reports a bad one as [applock.ErrInvalid].
type Option func(*config)

type config struct {
	concurrency, maxAttempts int
	lease, poll              time.Duration
	backoff                  acquire.Backoff
	onError                  func(error)
}

var defaultConfig = config{
	concurrency: 16,
	maxAttempts: 20,
	lease:       time.Minute,
	poll:        500 * time.Millisecond,
	backoff:     acquire.Backoff{First: time.Second, Limit: 10 * time.Minute},
}

// Concurrency sets how many deliveries run at once, from 1 to 10,000. The default is 16.
func Concurrency(n int) Option { return func(c *config) { c.concurrency = n } }

// Lease sets how long a relay owns the messages that it has claimed. If the relay dies, they wait
// that long. A handler starts in the first half of the lease, and its context ends at 90% of it, so
// set three times your slowest delivery. The default is 1 minute, and the minimum 100 ms.
func Lease(d time.Duration) Option { return func(c *config) { c.lease = d } }

// PollInterval sets how often an idle relay looks for messages, if nothing wakes it. A shorter one
// delivers sooner, but each poll costs three or four queries. The default is 500 ms.
func PollInterval(d time.Duration) Option { return func(c *config) { c.poll = d } }

// Backoff sets the delay after a message's first failure, which doubles with each further
// one up to limit. Jitter takes off up to half. The defaults are 1 s and 10 minutes.
func Backoff(first, limit time.Duration) Option {
	return func(c *config) { c.backoff = acquire.Backoff{First: first, Limit: limit} }
}

// MaxAttempts sets how many failed deliveries make a message a dead letter. The default is 20,
// which takes about an hour and a half with the default [Backoff]. A crash of the relay also
// counts, except the first of a series, because any message of the batch may have caused that.
func MaxAttempts(n int) Option { return func(c *config) { c.maxAttempts = n } }

// OnError sets the function that receives failed or overdue deliveries, and database errors.
// [Relay.Run] continues after these. fn gets one error at a time, and must be quick. The default
// writes them to GORM's logger.
func OnError(fn func(err error)) Option { return func(c *config) { c.onError = fn } }

func (c *config) apply(opts []Option) error {
	for _, opt := range opts {
		if opt == nil {
			return fmt.Errorf("%w: a nil outbox option", applock.ErrInvalid)
		}
		opt(c)
	}
	var problem string
	switch {
	case c.concurrency < 1 || c.concurrency > 10_000:
		problem = fmt.Sprintf("Concurrency(%d) must be from 1 to 10,000", c.concurrency)
	case c.maxAttempts < 1:
		problem = fmt.Sprintf("MaxAttempts(%d) must be at least 1", c.maxAttempts)
	case c.lease < 100*time.Millisecond:
		problem = fmt.Sprintf("Lease(%v) must be at least 100ms", c.lease)
	case c.poll <= 0:
		problem = fmt.Sprintf("PollInterval(%v) must be positive", c.poll)
	case c.backoff.First <= 0 || c.backoff.Limit < c.backoff.First:
		problem = fmt.Sprintf("Backoff(%v, %v) must be positive and in order", c.backoff.First, c.backoff.Limit)
	default:
		return nil
	}
	return fmt.Errorf("%w: outbox.%s", applock.ErrInvalid, problem)
}
