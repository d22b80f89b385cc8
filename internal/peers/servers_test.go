package peers

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Like the tests' PostgreSQL, each server is one node and never waits for the disk.

func startRedis(b *testing.B) (address string, installed bool) {
	address = freeAddress(b)
	host, port, _ := net.SplitHostPort(address)
	return address, startServer(b, address, "redis-server", "--bind", host, "--port", port, "--save", "", "--appendonly", "no")
}

func startEtcd(b *testing.B) (address string, installed bool) {
	address = freeAddress(b)
	clients, members := "http://"+address, "http://"+freeAddress(b)
	return address, startServer(b, address, "etcd", "--unsafe-no-fsync",
		"--listen-client-urls", clients, "--advertise-client-urls", clients,
		"--listen-peer-urls", members, "--initial-advertise-peer-urls", members, "--initial-cluster", "default="+members)
}

// startServer prints a program's version, and runs it until the benchmark ends.
func startServer(b *testing.B, address, program string, args ...string) (installed bool) {
	if _, err := exec.LookPath(program); err != nil {
		fmt.Printf("skipped %s: %v\n", program, err)
		return false
	}
	version, err := exec.Command(program, "--version").Output()
	require.NoError(b, err)
	version, _, _ = bytes.Cut(version, []byte("\n"))
	fmt.Printf("%s\n", version)

	dir := b.TempDir()
	log, err := os.Create(filepath.Join(dir, "log"))
	require.NoError(b, err)
	defer func() { _ = log.Close() }()
	server := exec.CommandContext(b.Context(), program, args...)
	server.Dir, server.Stdout, server.Stderr = dir, log, log
	require.NoError(b, server.Start())
	b.Cleanup(func() { _ = server.Wait() })

	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if conn, err := net.Dial("tcp", address); err == nil {
			_ = conn.Close()
			return true
		}
	}
	output, _ := os.ReadFile(log.Name())
	b.Fatalf("%s did not start:\n%s", program, output)
	return false
}

func freeAddress(b *testing.B) string {
	listener := listen(b)
	require.NoError(b, listener.Close())
	return listener.Addr().String()
}

func listen(tb testing.TB) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = listener.Close() })
	return listener
}
