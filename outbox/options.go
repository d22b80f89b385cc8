package outbox

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/gorm-applock/applock"
)

// Option configures a [Relay]. [Relay.Run] reports a bad one as [applock.ErrInvalid].
type Option func(*config)

type config struct {
	concurrency, maxAttempts int
	lease, poll              time.Duration
	firstDelay, maxDelay     time.Duration
	onError                  func(error)
}

var defaultConfig = config{
	concurrency: 16,
	maxAttempts: 20,
	lease:       time.Minute,
	poll:        500 * time.Millisecond,
	firstDelay:  time.Second,
	maxDelay:    10 * time.Minute,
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
	return func(c *config) { c.firstDelay, c.maxDelay = first, limit }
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
	case c.firstDelay <= 0 || c.maxDelay < c.firstDelay:
		problem = fmt.Sprintf("Backoff(%v, %v) must be positive and in order", c.firstDelay, c.maxDelay)
	default:
		return nil
	}
	return fmt.Errorf("%w: outbox.%s", applock.ErrInvalid, problem)
}

// backoff is the jittered delay after the given number of failures in a row.
func backoff(first, limit time.Duration, failures int) time.Duration {
	delay := limit
	if doublings := max(failures-1, 0); first <= limit>>doublings {
		delay = first << doublings
	}
	return delay - rand.N(delay/2+1)
}
