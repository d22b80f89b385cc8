package testdb

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// link is one client's connection through a Proxy.
type link struct {
	proxy  *Proxy
	client net.Conn
	ctx    context.Context // ends when the link is closed
	cancel context.CancelFunc

	frozen      atomic.Bool
	awaitsReply atomic.Bool
	onReply     atomic.Pointer[commitFault]

	idleMu sync.Mutex
	idle   *time.Timer
}

func newLink(ctx context.Context, p *Proxy, client net.Conn) *link {
	l := &link{proxy: p, client: client}
	l.ctx, l.cancel = context.WithCancel(ctx)
	return l
}

func (l *link) close() {
	l.cancel()
	_ = l.client.Close()
}

func (l *link) serve() {
	defer l.close()
	l.restartIdleClock()
	if !l.awaitFlow() {
		return
	}
	server, err := new(net.Dialer).DialContext(l.ctx, "tcp", *l.proxy.target.Load())
	if err != nil {
		return
	}
	defer func() { _ = server.Close() }()
	l.proxy.running.Go(func() { l.pump(server, l.client, l.passReply) })
	l.proxy.running.Go(func() { l.pump(l.client, server, l.passRequest) })
	<-l.ctx.Done()
}

func (l *link) pump(from, to net.Conn, pass func([]byte) bool) {
	defer l.close()
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if !l.awaitFlow() || err != nil {
			return
		}
		l.restartIdleClock()
		if !pass(buffer[:n]) {
			return
		}
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}

// awaitFlow waits out a stall, and says whether the link is still open.
func (l *link) awaitFlow() bool {
	select {
	case <-l.proxy.flowing():
	case <-l.ctx.Done():
	}
	if l.frozen.Load() {
		<-l.ctx.Done()
	}
	return l.ctx.Err() == nil
}

func (l *link) passRequest(data []byte) bool {
	p := l.proxy
	request := withoutUnanswered(p.engine, data)
	if len(request) > 0 && !l.awaitsReply.Swap(true) {
		p.roundTrips.Add(1)
		Delay(time.Duration(p.latency.Load()))
	}
	if fault := p.atCommit.Load(); fault != nil && isCommit(p.engine, request) && p.atCommit.CompareAndSwap(fault, nil) {
		l.onReply.Store(fault)
		return fault.before()
	}
	return true
}

func (l *link) passReply([]byte) bool {
	l.awaitsReply.Store(false)
	fault := l.onReply.Swap(nil)
	return fault == nil || fault.after()
}

func (l *link) restartIdleClock() {
	l.idleMu.Lock()
	defer l.idleMu.Unlock()
	if l.idle != nil {
		l.idle.Stop()
	}
	if limit := time.Duration(l.proxy.idleLimit.Load()); limit > 0 {
		l.idle = time.AfterFunc(limit, l.close)
	}
}
