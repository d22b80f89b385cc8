// Package tdspeer is a scripted stand-in for SQL Server that the real go-mssqldb driver can
// log in to. It records requests and replays a test's answers; it does not interpret T-SQL.
package tdspeer

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// Peer listens on a loopback port for the length of a test.
type Peer struct {
	address    string
	answer     func(Request) Reply
	nextCommit atomic.Pointer[Reply]

	mu       sync.Mutex
	requests []Request
}

// Start calls answer for each statement but the driver's ping, concurrently if there are
// several connections. An answer that blocks must return once the test's context ends.
func Start(tb testing.TB, answer func(Request) Reply) *Peer {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	p := &Peer{address: listener.Addr().String(), answer: answer}

	// Not the test's context, which ends before clean-ups that may still need the peer.
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			hangUp := func() { _ = conn.Close() }
			running.Go(func() {
				defer hangUp()
				defer context.AfterFunc(ctx, hangUp)()
				if err := p.serve(conn); err != nil {
					tb.Errorf("tdspeer: %v", err)
				}
			})
		}
	})
	tb.Cleanup(func() {
		_ = listener.Close()
		stop()
		running.Wait()
	})
	return p
}

// DSN is what go-mssqldb needs to reach the peer.
func (p *Peer) DSN() string { return "sqlserver://test:test@" + p.address + "?encrypt=disable" }

// Requests returns everything received so far, in order, transaction requests included.
func (p *Peer) Requests() []Request {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.requests)
}

// AnswerNextCommit gives the next commit this reply, in place of a success.
func (p *Peer) AnswerNextCommit(reply Reply) { p.nextCommit.Store(&reply) }

// serve returns nil when either side hangs up, and an error for what it cannot handle.
func (p *Peer) serve(conn net.Conn) error {
	for {
		m, err := readMessage(conn)
		if err != nil {
			return nil
		}
		response, drop, err := p.respond(m)
		if drop || err != nil {
			return err
		}
		if writeMessage(conn, response) != nil {
			return nil
		}
	}
}

func (p *Peer) respond(m message) (response []byte, drop bool, err error) {
	switch m.kind {
	case packetPrelogin:
		return preloginResponse(), false, nil
	case packetLogin:
		return slices.Concat(loginAck(), done(0, 0)), false, nil
	case packetAttention:
		return done(doneAttention, 0), false, nil
	}
	request, err := parseRequest(m)
	if err != nil {
		return nil, false, fmt.Errorf("reading a request: %w", err)
	}
	if strings.TrimSuffix(request.SQL, ";") == "select 1" {
		return done(0, 0), false, nil
	}
	p.record(request)
	var reply Reply
	if request.Kind == Statement {
		reply = p.answer(request)
	} else if scripted := p.nextCommit.Load(); scripted != nil && request.Kind == Commit && p.nextCommit.CompareAndSwap(scripted, nil) {
		reply = *scripted
	} else {
		return slices.Concat(transactionChange(request.Kind), done(0, 0)), false, nil
	}
	if reply.Drop || reply.Hang {
		return nil, reply.Drop, nil
	}
	response, err = reply.encode()
	return response, false, err
}

func (p *Peer) record(r Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.requests = append(p.requests, r)
}
