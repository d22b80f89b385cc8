package peers

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/go-redsync/redsync/v4"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	etcd "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

const poolSize = 8

// errUnlock marks a failure that came to light after the transaction had committed.
var errUnlock = errors.New("committed, but the lock was not held to the end")

// contender is a way to lock.
type contender struct {
	name    string
	open    opener
	server  string // the address of its lock server, if it needs one
	ours    bool
	variant bool // it differs from the one before only in speed
}

// opener opens the pool and clients that the workers of one process share.
type opener func(process) (newWorker func() worker)

// worker runs fn in a transaction, under the lock of a counter.
type worker func(id int, fn func(*gorm.DB) error) error

// process stands for one instance of a service.
type process struct {
	b        *testing.B
	database testdb.Database
	link     *link // to the lock server
	lease    time.Duration
}

func (c contender) process(b *testing.B, d testdb.Database, lease time.Duration) process {
	p := process{b: b, database: d, lease: lease}
	if c.server != "" {
		p.link = newLink(b, c.server, roundTrip)
	}
	return p
}

func (p process) pool() *gorm.DB {
	db := p.database.Open(p.b)
	pool, err := db.DB()
	require.NoError(p.b, err)
	pool.SetMaxOpenConns(poolSize)
	pool.SetMaxIdleConns(poolSize)
	return db
}

func lockName(id int) string { return applock.Name("counter", id) }

// shared is for a worker that has no state of its own.
func shared(w worker) func() worker { return func() worker { return w } }

func plugin(p process) func() worker {
	db := p.pool()
	require.NoError(p.b, db.Use(applock.New(applock.Timeout(time.Minute))))
	return shared(func(id int, fn func(*gorm.DB) error) error {
		return applock.WithAppLock(db, lockName(id), fn)
	})
}

func pluginWithConnector(p process) func() worker {
	p.database.Wrap = applock.Connector
	return plugin(p)
}

// rowLock adds FOR UPDATE to the transaction's own read, so it sends no extra statement.
func rowLock(p process) func() worker {
	db := p.pool()
	return shared(func(_ int, fn func(*gorm.DB) error) error {
		return db.Transaction(func(tx *gorm.DB) error {
			return fn(tx.Clauses(clause.Locking{Strength: clause.LockingStrengthUpdate}).Session(&gorm.Session{}))
		})
	})
}

// quickRetries waits a tenth as long as redsync's default. Redis's manual asks for a random delay
// that is longer than an attempt.
var quickRetries = redsync.WithRetryDelayFunc(func(int) time.Duration {
	return 5*time.Millisecond + rand.N(20*time.Millisecond)
})

func redsyncMutex(opts ...redsync.Option) opener {
	return func(p process) func() worker {
		db := p.pool()
		client := redis.NewClient(&redis.Options{Addr: p.link.address})
		p.b.Cleanup(func() { _ = client.Close() })
		locks := redsync.New(goredis.NewPool(client))
		// With the default of 32 tries, calls for a busy name would fail.
		opts := append([]redsync.Option{redsync.WithExpiry(p.lease), redsync.WithTries(math.MaxInt)}, opts...)
		return shared(func(id int, fn func(*gorm.DB) error) error {
			mutex := locks.NewMutex(lockName(id), opts...)
			if err := mutex.Lock(); err != nil {
				return err
			}
			return transactAndUnlock(db, fn, func() error {
				if held, err := mutex.Unlock(); !held {
					return errors.Join(redsync.ErrLockAlreadyExpired, err)
				}
				return nil
			})
		})
	}
}

func etcdMutex(p process) func() worker {
	db := p.pool()
	client, err := etcd.New(etcd.Config{Endpoints: []string{p.link.address}, Logger: zap.NewNop()})
	require.NoError(p.b, err)
	p.b.Cleanup(func() { _ = client.Close() })
	return func() worker {
		// Mutexes of one session do not exclude each other, and a session for each call would cost
		// two more round trips. So each worker keeps its own.
		session, err := concurrency.NewSession(client, concurrency.WithTTL(int(p.lease.Seconds())))
		require.NoError(p.b, err)
		return func(id int, fn func(*gorm.DB) error) error {
			mutex := concurrency.NewMutex(session, lockName(id))
			if err := mutex.Lock(p.b.Context()); err != nil {
				return err
			}
			return transactAndUnlock(db, fn, func() error {
				err := mutex.Unlock(p.b.Context())
				select {
				case <-session.Done(): // Unlock does not report this
					return concurrency.ErrSessionExpired
				default:
					return err
				}
			})
		}
	}
}

func transactAndUnlock(db *gorm.DB, fn func(*gorm.DB) error, unlock func() error) error {
	err := db.Transaction(fn)
	unlockErr := unlock()
	if err == nil && unlockErr != nil {
		return fmt.Errorf("%w: %w", errUnlock, unlockErr)
	}
	return err
}
