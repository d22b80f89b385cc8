package outbox

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/acquire"
)

// Relay delivers the messages of one table. Make one with [NewRelay]. Any number of relays, in any
// processes, can share the work.
//
// A relay claims 256 keys at a time, so fewer may all go to one relay. It keeps up to about 1,000
// messages plus [Concurrency] in memory. A poll visits every waiting key, and every failing message
// without a key; with many thousands, a busy relay polls as rarely as every fourth interval.
//
// If a relay dies, another retries its batch when the [Lease] ends, one message at a time. A
// message that always crashes its relay is thus a dead letter after [MaxAttempts] + 1 crashes, and
// the rest of its batch is delivered.
//
// On MySQL, do not give a relay a pool at READ UNCOMMITTED, where it would wait for open
// transactions, or with autocommit=0, which costs two more round trips for each statement. On
// SQLite an open write transaction blocks the relay, so set busy_timeout.
type Relay struct {
	config
	db      *gorm.DB
	table   Table
	deliver func(ctx context.Context, m Message) error
	invalid error
	wake    chan struct{}
	// reporting keeps the calls of onError apart.
	reporting sync.Mutex
}

// NewRelay returns a relay that calls deliver for each committed message of [DefaultTable]. Start
// it with [Relay.Run]. See [Table.NewRelay].
func NewRelay(db *gorm.DB, deliver func(ctx context.Context, m Message) error, opts ...Option) *Relay {
	return DefaultTable.NewRelay(db, deliver, opts...)
}

// NewRelay returns a relay that calls deliver for each committed message, with no transaction
// open, and concurrently for different keys. An error or a panic is a failed attempt; see
// also [Permanent] and [RetryAfter]. [DeliveryOf] gives deliver the headers and the attempt's number.
//
// deliver must return when ctx ends: after the [Lease], another relay may take the message.
// After a second lease this relay counts a failed attempt, and stops waiting for deliver.
func (t Table) NewRelay(db *gorm.DB, deliver func(ctx context.Context, m Message) error, opts ...Option) *Relay {
	r := &Relay{config: defaultConfig, db: db, table: t, deliver: deliver, wake: make(chan struct{}, 1)}
	if r.invalid = r.apply(opts); deliver == nil {
		r.invalid = fmt.Errorf("%w: the outbox relay's deliver function is nil", applock.ErrInvalid)
	}
	return r
}

// stopGrace is how long a stopping relay waits for the database.
const stopGrace = 5 * time.Second

// Run delivers messages until ctx ends. It then cancels the running deliveries, gives back the
// messages that have not started, records each result, and returns nil. It waits for a handler
// until at most two leases after its claim, and for a failing database up to 10 s.
//
// It returns an error only for bad arguments, at once. It reports all other errors to [OnError] and
// keeps trying, so it survives a restart of the database. If OnError panics, Run stops in the same
// way, and then panics with that value.
func (r *Relay) Run(ctx context.Context) error {
	if r.invalid != nil {
		return r.invalid
	}
	s, err := r.table.onSource(r.db)
	if err != nil {
		return err
	}
	primary, err := newPrimaryCheck(s.db)
	if err != nil {
		return err
	}
	d := newDispatcher(r, s)
	ctx, d.stop = context.WithCancel(ctx)
	defer d.stop()
	running.Store(d, r.table.addressOn(s.db))
	defer running.Delete(d)
	var workers sync.WaitGroup
	for range r.concurrency {
		workers.Go(func() { d.work(ctx) })
	}

	// A claim that was cut short would strand its messages for a whole lease.
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(stopGrace, cancel) })()
	for failures := 0; ctx.Err() == nil; {
		pause, err := d.step(lingering)
		err = cmp.Or(primary.run(ctx, err != nil), err)
		if err == nil {
			failures = 0
			d.wait(ctx, pause)
			continue
		}
		d.report(ctx, err)
		d.lapWanted = true // the step may have lost its place
		failures++
		rest(ctx, failures)
	}

	close(d.queue)
	d.work(ctx) // skips what is queued, though every worker may be busy
	d.finish(context.WithoutCancel(ctx))
	workers.Wait()
	if p := d.fatal.Load(); p != nil {
		panic(p.value)
	}
	return nil
}

// rest waits after so many database errors in a row.
func rest(ctx context.Context, failures int) {
	acquire.Sleep(ctx, acquire.Backoff{First: 10 * time.Millisecond, Limit: 5 * time.Second}.Delay(failures))
}
