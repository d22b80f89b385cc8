package peers

import (
	"bytes"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

// link delays all that clients send to a lock server. testdb.Proxy delays only what follows a
// reply, which is the same for PostgreSQL. But etcd's client sends requests and acknowledgements
// without waiting, so some of its calls would be delayed twice, and others not at all.
type link struct {
	address string
	latency time.Duration
	stalled sync.Mutex // nothing reaches the server while it is locked
}

func newLink(tb testing.TB, server string, latency time.Duration) *link {
	listener := listen(tb)
	l := &link{address: listener.Addr().String(), latency: latency}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go l.serve(client, server)
		}
	}()
	return l
}

// serve returns once either side has closed its connection.
func (l *link) serve(client net.Conn, address string) {
	defer func() { _ = client.Close() }()
	server, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	type packet struct {
		data []byte
		due  time.Time
	}
	inFlight := make(chan packet, 1024)
	go func() {
		defer close(inFlight)
		buffer := make([]byte, 64<<10)
		for {
			n, err := client.Read(buffer)
			if err != nil {
				return
			}
			inFlight <- packet{bytes.Clone(buffer[:n]), time.Now().Add(l.latency)}
		}
	}()
	go func() {
		defer func() { _ = server.Close() }()
		for p := range inFlight {
			testdb.Delay(time.Until(p.due))
			l.stalled.Lock()
			_, _ = server.Write(p.data)
			l.stalled.Unlock()
		}
	}()
	_, _ = io.Copy(client, server)
}

func TestLinkDelaysARequestThatFollowsNoReply(t *testing.T) {
	const latency = 20 * time.Millisecond
	listener := listen(t)
	client, err := net.Dial("tcp", newLink(t, listener.Addr().String(), latency).address)
	require.NoError(t, err)
	defer func() { _ = client.Close() }()
	server, err := listener.Accept()
	require.NoError(t, err)
	defer func() { _ = server.Close() }()

	for _, request := range []string{"first", "second"} {
		start := time.Now()
		_, err := io.WriteString(client, request)
		require.NoError(t, err)
		got := make([]byte, len(request))
		_, err = io.ReadFull(server, got)
		require.NoError(t, err)
		require.Equal(t, request, string(got))
		require.GreaterOrEqual(t, time.Since(start), latency)
	}
}
