package applock

import (
	"context"
	"database/sql"
	"fmt"
	"reflect"
	"slices"
	"time"
	"unicode/utf16"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/lock"
)

// Option is a setting. Pass it to [New] as a default, or to a call to override that default. A
// [Mode] is also an Option. Not every call has a use for every option:
//
//	                     begins a      in an open    session
//	                     transaction   transaction   lock      Lead
//	Timeout              yes           yes           yes       no
//	Retry                yes           no            yes       no
//	Isolation            yes           no            no        no
//	AllowStaleSnapshot   yes           yes           no        no
//	StrictOrder          yes           yes           no        no
//	Heartbeat            no            no            yes       yes
//
// An option that a call ignores is no error. GORM's logger gets one warning, unless it is a default.
// [Held] and [Release] use only [Principal] and [Slots]. [ReportOnly], [JoinContext] and [BindContext]
// belong on New alone.
//
// MaxLocks, StrictOrder, AllowStaleSnapshot, Observe and Intercept also apply to later requests on
// the call's tx. Other options, and all those of a session lock, apply to one request.
type Option interface{ apply(*config) error }

type config struct {
	acquire.Options
	mode    Mode
	hasMode bool
	also    []Claim
	// given are the options that the call itself has set, of those that some calls ignore.
	given optionSet
	// plugin is set for the options of New.
	plugin *Plugin
}

var defaultOptions = acquire.Options{
	Principal: lock.Public,
	Timeout:   5 * time.Second,
	Heartbeat: 2 * time.Second,
	Inherited: acquire.Inherited{MaxLocks: 1000},
	NewError:  newError,
}

func (c *config) apply(opts []Option) error {
	for _, opt := range opts {
		if opt == nil {
			return fmt.Errorf("%w: an option is nil", ErrInvalid)
		}
		if err := opt.apply(c); err != nil {
			return err
		}
	}
	return nil
}

type option func(*config) error

func (o option) apply(c *config) error { return o(c) }

func invalidOption(format string, args ...any) Option {
	return option(func(*config) error { return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...)) })
}

func setting(set func(*config)) Option {
	return option(func(c *config) error {
		set(c)
		return nil
	})
}

// pluginSetting is an option that New takes, and no call.
func pluginSetting(name string, set func(*config)) Option {
	return option(func(c *config) error {
		if c.plugin == nil {
			return fmt.Errorf("%w: %s belongs on New, not on a call", ErrInvalid, name)
		}
		set(c)
		return nil
	})
}

// Also adds one more name to a call, with its own mode. All the names are locked in byte order.
func Also(resource string, mode Mode) Option {
	return option(func(c *config) error {
		c.also = append(slices.Clip(c.also), Claim{Resource: resource, Mode: mode})
		return mode.requestable()
	})
}

// Forever is the [Timeout] that waits until the context ends.
const Forever = lock.Forever

// Timeout limits the whole wait for a call's locks: behind other callers in the process, for a
// connection, and at the server. After it the call returns [ErrTimeout]. It does not limit fn or
// its row locks; use the context for that. The default is 5 s.
//
// Timeout(0) does not wait for a lock, and only the context limits its wait for a connection.
// Timeout([Forever]) waits until the context ends.
//
// The server's own limit on statements can end the wait sooner, which is also ErrTimeout. If the
// server does not answer, the plugin gives up 1.5 s after the timeout, or after 5 s with
// Timeout(0). It then rolls the transaction back, even your own, because it cannot know which locks
// were granted. On MySQL a timeout may come a second late. On SQLite with cache=shared it may come
// 1.5 s late, and Timeout(0) may take 5 s.
func Timeout(d time.Duration) Option {
	if d < 0 && d != Forever {
		return invalidOption("Timeout(%s) is negative; use 0 for no wait, or Forever", d)
	}
	return setting(func(c *config) { c.Timeout, c.given = d, c.given|timeoutOption })
}

// Retry allows up to n more attempts after a lock timeout, a deadlock or a serialization failure,
// with growing pauses. It applies only if the plugin began the transaction and knows that it rolled
// back. It runs fn again, so fn must be safe to repeat. It never repeats a statement's hooks. The
// default is 0.
//
// The pauses double from 10 ms to 1 s, and jitter takes off up to half. Each attempt has a new
// [Timeout]. For a scope, a model's write or a session lock, only the lock request is repeated.
func Retry(n int) Option {
	if n < 0 {
		return invalidOption("Retry(%d) is negative", n)
	}
	return setting(func(c *config) { c.Retries, c.given = n, c.given|retryOption })
}

// Principal sets the namespace of lock names: one name under two principals is two locks. On SQL
// Server it is @DbPrincipal, and must be a user or role that the connection belongs to. The default
// is "public".
func Principal(name string) Option {
	const sysname = 128
	if lock.CheckName(name) != nil || len(utf16.Encode([]rune(name))) > sysname {
		return invalidOption("Principal(%.140q) must be 1 to %d characters of valid UTF-8 without NUL", name, sysname)
	}
	return setting(func(c *config) { c.Principal = name })
}

// Isolation sets the isolation level of transactions that the plugin begins. The default is the
// connection's level.
func Isolation(level sql.IsolationLevel) Option {
	if level < sql.LevelDefault || level > sql.LevelLinearizable {
		return invalidOption("Isolation(%d) is no sql.IsolationLevel", level)
	}
	return setting(func(c *config) { c.Isolation, c.given = level, c.given|isolationOption })
}

// AllowStaleSnapshot lets a transaction at repeatable read or above miss what the previous holder
// committed.
//
// Without it, on PostgreSQL, a new name in a transaction that is already open is [ErrStaleSnapshot],
// and a transaction that the plugin begins takes its snapshot after the grant. On MySQL, once a name
// is taken after the transaction's first read, its later queries are sent as locking reads.
//
// For that late snapshot on PostgreSQL, the plugin waits for the locks, commits the empty
// transaction while it keeps them, and begins another. A SET LOCAL from before the lock would be
// lost. If a plugin that wraps GORM's pool may have sent one, the call is ErrStaleSnapshot. If a
// database/sql driver sends one with BEGIN, the plugin cannot see it: set the value in fn, or pass
// this option, which keeps the first transaction.
//
// On MySQL a snapshot also starts at the check of an upsert with model locks, and at any write if
// the database has a stored function or a trigger that reads. A procedure, a stored function and a
// view still read the old snapshot; GORM's logger gets one warning. The plugin does not see SQL
// that you send to a *sql.Tx yourself, nor a trigger that information_schema hides from your
// account.
func AllowStaleSnapshot() Option {
	return setting(func(c *config) { c.AllowStale, c.given = true, c.given|allowStaleOption })
}

// StrictOrder makes a request that can deadlock return [ErrLockOrder]. That is an upgrade of a
// mode, or a new name that sorts before one that the transaction holds. By default such a request
// runs, and observers get an [EventOrder].
func StrictOrder() Option {
	return setting(func(c *config) { c.Strict, c.given = true, c.given|strictOption })
}

// MaxLocks limits how many different names one transaction can lock, however many rows they cover.
// A request over the limit returns [ErrTooManyLocks] and locks nothing. The default is 1,000; every
// lock takes memory on the server.
func MaxLocks(n int) Option {
	if n < 1 {
		return invalidOption("MaxLocks(%d) is below 1", n)
	}
	return setting(func(c *config) { c.MaxLocks = n })
}

// Heartbeat sets how often a session lock is checked, or its lease renewed, and how long that may take.
// A loss is noticed within two heartbeats. If d is too short, a brief network delay counts as a loss. The
// default is 2 s.
func Heartbeat(d time.Duration) Option {
	if d <= 0 {
		return invalidOption("Heartbeat(%s) is not positive", d)
	}
	return setting(func(c *config) { c.Heartbeat, c.given = d, c.given|heartbeatOption })
}

// Observe adds an [Observer], and keeps those that are already set. On [New] it sees all requests.
// On a call it sees that call and the requests inside it.
func Observe(o Observer) Option {
	if o == nil {
		return invalidOption("Observe(nil)")
	}
	return setting(func(c *config) {
		if !reflect.ValueOf(o).Comparable() || !slices.Contains(c.Observers, acquire.Observer(observer{o})) {
			c.Observers = append(slices.Clip(c.Observers), observer{o})
		}
	})
}

// Intercept calls fn before each request is queued or sent. An error from fn fails the
// request as if the server had refused it. Package applocktest is built on it.
func Intercept(fn func(ctx context.Context, locks []Claim) error) Option {
	if fn == nil {
		return invalidOption("Intercept(nil)")
	}
	intercept := func(ctx context.Context, locks []lock.Lock) error { return fn(ctx, claimsOf(locks)) }
	return setting(func(c *config) { c.Intercepts = append(slices.Clip(c.Intercepts), intercept) })
}

// SingleWriter is an option of [New] for a cluster whose nodes all take writes, such as Galera. It
// promises that every client reaches the same node, and that a change of node closes the connections to
// the old one. Each node has locks of its own, so without it such a cluster is refused with
// [ErrUnsupported]. If clients use several nodes, use [LockTable].
//
// It also turns off the warning about a MariaDB server that replicates from another and takes writes.
func SingleWriter() Option {
	return pluginSetting("SingleWriter", func(c *config) { c.SingleWriter = true })
}
