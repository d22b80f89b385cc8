package testdb

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Proxy forwards TCP to a database, counts round trips, and injects faults.
type Proxy struct {
	engine     Engine
	listener   net.Listener
	closed     <-chan struct{}
	running    sync.WaitGroup
	target     atomic.Pointer[string]
	roundTrips atomic.Int64
	latency    atomic.Int64
	idleLimit  atomic.Int64
	atCommit   atomic.Pointer[commitFault]

	mu     sync.Mutex
	links  map[*link]bool
	stalls int
	flows  chan struct{} // closed while nothing stalls
}

// commitFault's steps run on either side of the server, and say whether to go on.
type commitFault struct{ before, after func() bool }

func startProxy(tb testing.TB, target *Database) *Proxy {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	// Not the test's context, which ends before clean-ups that may still need the proxy.
	ctx, stop := context.WithCancel(context.Background())
	p := &Proxy{engine: target.Engine, listener: listener, closed: ctx.Done(), links: map[*link]bool{}, flows: make(chan struct{})}
	close(p.flows)
	p.PointAt(tb, target)
	p.running.Go(func() { p.accept(ctx) })
	tb.Cleanup(func() {
		_ = listener.Close()
		stop()
		p.running.Wait()
	})
	return p
}

func (p *Proxy) accept(ctx context.Context) {
	for {
		client, err := p.listener.Accept()
		if err != nil {
			return
		}
		l := newLink(ctx, p, client)
		p.mu.Lock()
		p.links[l] = true
		p.mu.Unlock()
		p.running.Go(func() {
			l.serve()
			p.mu.Lock()
			defer p.mu.Unlock()
			delete(p.links, l)
		})
	}
}

func (p *Proxy) eachLink(do func(*link)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		do(l)
	}
}

func (p *Proxy) flowing() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.flows
}

// RoundTrips counts, over all connections, the times that a client spoke first or after the
// server had. A MySQL request that gets no reply is not counted.
func (p *Proxy) RoundTrips() int64 { return p.roundTrips.Load() }

// SetLatency adds that much to every round trip. The request bears all of it.
func (p *Proxy) SetLatency(roundTrip time.Duration) { p.latency.Store(int64(roundTrip)) }

// PointAt sends new connections to the server of target, as a change in DNS does. Current ones
// stay where they are.
func (p *Proxy) PointAt(tb testing.TB, target *Database) {
	tb.Helper()
	address := target.address(tb)
	p.target.Store(&address)
}

// Freeze silences the current connections, as when a virtual IP has moved away from their server.
// Only Cut ends them. New connections work; Stall silences those too.
func (p *Proxy) Freeze() { p.eachLink(func(l *link) { l.frozen.Store(true) }) }

// Cut closes every current connection.
func (p *Proxy) Cut() { p.eachLink((*link).close) }

// Stall is a silent partition: nothing is forwarded, not even a close, on current and new
// connections until resume.
func (p *Proxy) Stall() (resume func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stalls++; p.stalls == 1 {
		p.flows = make(chan struct{})
	}
	return sync.OnceFunc(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.stalls--; p.stalls == 0 {
			close(p.flows)
		}
	})
}

// CutIdle closes, from now on, connections that carry nothing for so long. Zero turns it off.
func (p *Proxy) CutIdle(after time.Duration) {
	p.idleLimit.Store(int64(after))
	p.eachLink((*link).restartIdleClock)
}

// CutAtCommit closes the connection that sends the next COMMIT: in place of the server's
// reply, or else of the request.
func (p *Proxy) CutAtCommit(afterServerGotIt bool) (done <-chan struct{}) {
	cut := make(chan struct{})
	drop := func() bool {
		close(cut)
		return false
	}
	p.atCommit.Store(&commitFault{before: func() bool { return afterServerGotIt || drop() }, after: drop})
	return cut
}

// StallAtCommit holds back the reply to the next COMMIT until resume.
func (p *Proxy) StallAtCommit() (stalled <-chan struct{}, resume func()) {
	reached, resumed := make(chan struct{}), make(chan struct{})
	p.atCommit.Store(&commitFault{before: func() bool { return true }, after: func() bool {
		close(reached)
		select {
		case <-resumed:
			return true
		case <-p.closed:
			return false
		}
	}})
	return reached, sync.OnceFunc(func() { close(resumed) })
}
