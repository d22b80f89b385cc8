package session

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

const (
	// maxShared is how many connections locks should be held on.
	maxShared = 4
	// maxWaiting is how many connections may wait at the server.
	maxWaiting = 4
)

// pool is the connections that session locks have taken from one *sql.DB.
type pool struct {
	*acquire.Pool
	// server is nil if only leases keep the locks, and renewer if only connections do.
	server  engine.Sessions
	renewer *renewer
	// opening has room for the one request that gets a connection to share.
	opening chan struct{}
	polling atomic.Int64
	// proven is set once the server has confirmed a lock that it granted.
	proven atomic.Bool

	mu    sync.Mutex
	conns []*conn
}

// quota leaves one connection for the holders' work. The pool's size may change at any time.
func (p *pool) quota() int {
	if size := p.DB.Stats().MaxOpenConnections; size > 0 {
		return size - 1
	}
	return math.MaxInt
}

// connection returns a connection on which to ask for locks without a wait, or nil if the quota is
// used up. The caller must leave it.
func (p *pool) connection(a *acquire.Attempt, locks []lock.Lock) (c *conn, opened bool, err error) {
	if p.quota() == 0 {
		return nil, false, fmt.Errorf("%w: a session lock would take the pool's only connection; call SetMaxOpenConns with 2 or more", lock.ErrUnsupported)
	}
	c = p.join(locks)
	if c != nil {
		return c, false, nil
	}
	ctx, cancel := a.PoolContext()
	defer cancel()
	select {
	case p.opening <- struct{}{}:
		defer func() { <-p.opening }()
	case <-ctx.Done():
		return nil, false, a.Failure(ctx, acquire.StagePool, nil)
	}
	c = p.join(locks)
	if c != nil {
		return c, false, nil
	}
	c = p.reserve(func(int) bool { return true })
	if c == nil {
		return nil, false, nil
	}
	if err := c.connect(a); err != nil {
		c.fail(err)
		return nil, false, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	c.shared = true
	return c, true, nil
}

// join returns a shared connection, if there is one. It prefers one that the server can be asked on,
// and then one whose lock of the name covers the request's.
func (p *pool) join(locks []lock.Lock) (found *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.conns {
		if !c.shared || c.users == 0 || c.stalled() {
			continue
		}
		if held := c.locks[p.server.Fold(locks[0].Key)]; held == nil || !p.compatible(held.Lock, locks[0]) {
			found = c
			break
		} else if found == nil || p.covers(held.Lock, locks[0]) {
			found = c
		}
	}
	if found != nil {
		found.users++
	}
	return found
}

// compatible reports whether the server might grant both locks, which have one folded key.
func (p *pool) compatible(a, b lock.Lock) bool {
	return a.Key != b.Key || p.Engine.Effective(a.Mode).Compatible(p.Engine.Effective(b.Mode))
}

func (p *pool) covers(held, wanted lock.Lock) bool {
	return held.Key == wanted.Key && p.Engine.Effective(held.Mode).Covers(p.Engine.Effective(wanted.Mode))
}

// reserveForWait returns a conn that is not connected yet, or nil. Waits never use up the quota,
// so that a try is always answered at once.
func (p *pool) reserveForWait() *conn {
	return p.reserve(func(unshared int) bool { return unshared < min(maxWaiting, p.quota()-1) && p.HasSpareConnection() })
}

func (p *pool) reserve(allowed func(unshared int) bool) *conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	shared, unshared := p.count()
	if shared+unshared >= p.quota() || !allowed(unshared) {
		return nil
	}
	c := &conn{pool: p, users: 1, turn: make(chan struct{}, 1), closed: make(chan struct{}), faster: make(chan struct{}, 1),
		probing: make(chan struct{}, 1), locks: map[lock.Key]*heldLock{}, handles: map[*Handle]bool{}, releasedKeys: map[lock.Key]bool{}}
	c.shown.Renumber()
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	p.conns = append(p.conns, c)
	return c
}

// mayKeep reports whether c may keep the one lock that it was granted: if few connections are
// shared, or if it must.
func (c *conn) mayKeep(must bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	keeping := 0
	for _, other := range c.conns {
		if other.users > 0 && (other.shared || other.keeps) {
			keeping++
		}
	}
	c.keeps = must || keeping < maxShared
	return c.keeps
}

// count leaves out those that are being closed.
func (p *pool) count() (shared, unshared int) {
	for _, c := range p.conns {
		if c.users > 0 && c.shared {
			shared++
		} else if c.users > 0 {
			unshared++
		}
	}
	return shared, unshared
}
