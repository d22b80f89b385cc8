package applockgrpc_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/contrib/applockgrpc"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testweb"
	"github.com/gorm-applock/applock/once"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

var errDeclined = errors.New("declined")

// server is a real gRPC server. The payload of a request is its account.
type server struct {
	pb.UnimplementedTestServiceServer
	client pb.TestServiceClient
	handle func(ctx context.Context, how string) error
	// served gets a value when a call has left all interceptors.
	served chan struct{}
}

func (s *server) UnaryCall(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	err := s.handle(ctx, strings.Join(metadata.ValueFromIncomingContext(ctx, "how"), ""))
	return &pb.SimpleResponse{Username: rand.Text(), Payload: &pb.Payload{Body: []byte{0, 255}}}, err
}

func (*server) EmptyCall(context.Context, *pb.Empty) (*pb.Empty, error) { return &pb.Empty{}, nil }

func serve(t *testing.T, handle func(ctx context.Context, how string) error, stack ...grpc.UnaryServerInterceptor) *server {
	s := &server{handle: handle, served: make(chan struct{}, 100)}
	outside := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
		defer func() {
			if recover() != nil {
				err = status.Error(codes.Internal, "recovered")
			} else if errors.Is(err, errDeclined) {
				err = status.Error(codes.FailedPrecondition, "declined")
			}
			s.served <- struct{}{}
		}()
		return handler(ctx, request)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	g := grpc.NewServer(grpc.UnaryInterceptor(outside), grpc.ChainUnaryInterceptor(stack...))
	pb.RegisterTestServiceServer(g, s)
	go func() { _ = g.Serve(listener) }()
	t.Cleanup(g.Stop)
	conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	s.client = pb.NewTestServiceClient(conn)
	return s
}

type answer struct {
	*status.Status
	response *pb.SimpleResponse
	replayed bool
}

func (s *server) call(ctx context.Context, account string, pairs ...string) answer {
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(ctx, pairs...), time.Minute)
	defer cancel()
	var header metadata.MD
	response, err := s.client.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: []byte(account)}}, grpc.Header(&header))
	return answer{status.Convert(err), response, len(header.Get("idempotent-replayed")) > 0}
}

func lock(t *testing.T, db *gorm.DB, config applockgrpc.LockConfig) grpc.UnaryServerInterceptor {
	config.Names = func(_ context.Context, _ string, request any) []string {
		if r, ok := request.(*pb.SimpleRequest); ok {
			return []string{applock.Name("account", string(r.GetPayload().GetBody()))}
		}
		return nil
	}
	interceptor, err := applockgrpc.Lock(db, config)
	require.NoError(t, err)
	return interceptor
}

func idempotent(t *testing.T, db *gorm.DB, optional bool) grpc.UnaryServerInterceptor {
	interceptor, err := applockgrpc.Idempotent(db, applockgrpc.IdempotentConfig{
		Methods: []string{pb.TestService_UnaryCall_FullMethodName}, Optional: optional,
		Scope: func(ctx context.Context) string {
			return append(metadata.ValueFromIncomingContext(ctx, "tenant"), "acme")[0]
		},
	})
	require.NoError(t, err)
	return interceptor
}

func writes(s *testweb.Service) func(context.Context, string) error {
	return func(ctx context.Context, how string) error {
		s.Write(ctx, applockgrpc.Tx(ctx))
		if how == "panic" {
			panic("boom")
		}
		return map[string]error{
			"status": status.Error(codes.NotFound, "no such account"), "error": errors.New("failed"), "rendered later": errDeclined,
			"busy": fmt.Errorf("secret: %w", applock.ErrTimeout), "misuse": fmt.Errorf("secret: %w", applock.ErrLockOrder),
		}[how]
	}
}

func TestStacks(t *testing.T) {
	testweb.Each(t, func(t *testing.T, s *testweb.Service) {
		locked, keyed := lock(t, s.DB, applockgrpc.LockConfig{}), idempotent(t, s.DB, true)
		for name, stack := range map[string][]grpc.UnaryServerInterceptor{"lock": {locked}, "once": {keyed}, "lock, once": {locked, keyed}, "once, lock": {keyed, locked}} {
			t.Log(name)
			before, key := s.Effects(), []string{"idempotency-key", name}

			client, hangUp := context.WithCancel(t.Context())
			g := serve(t, func(ctx context.Context, _ string) error {
				s.Write(ctx, applockgrpc.Tx(ctx))
				hangUp()
				<-ctx.Done()
				return nil
			}, stack...)
			require.Equal(t, codes.Canceled, g.call(client, "1", key...).Code())
			<-g.served

			g = serve(t, writes(s), stack...)
			for how, want := range map[string]string{
				"status": "NotFound no such account", "error": "Unknown failed", "rendered later": "FailedPrecondition declined",
				"panic": "Internal recovered", "busy": "Unavailable the resource is busy", "misuse": "Internal internal error",
			} {
				for _, pairs := range [][]string{{"how", how}, {"how", how, key[0], key[1]}} {
					a := g.call(t.Context(), "1", pairs...)
					require.Equal(t, want, a.Code().String()+" "+a.Message())
				}
			}
			require.Equal(t, before, s.Effects())

			first, again, replays := g.call(t.Context(), "1", key...), g.call(t.Context(), "1", key...), name != "lock"
			require.NoError(t, errors.Join(first.Err(), again.Err(), g.call(t.Context(), "1").Err()))
			require.Equal(t, []bool{false, replays, replays}, []bool{first.replayed, again.replayed, proto.Equal(first.response, again.response)})
			require.Equal(t, map[bool]int64{true: 2, false: 3}[replays], s.Effects()-before)
		}
	})
}

func TestDuplicatesOnTwoReplicasRunOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := testweb.New(t, d)
		replicas := []*server{serve(t, writes(s), idempotent(t, s.DB, false)), serve(t, writes(s), idempotent(t, s.Rival, false))}
		var wg sync.WaitGroup
		for i := range 8 {
			wg.Go(func() { assert.NoError(t, replicas[i%2].call(t.Context(), "1", "idempotency-key", "k").Err()) })
		}
		wg.Wait()
		require.EqualValues(t, 1, s.Effects())
	})
}

func TestRefusals(t *testing.T) {
	s := testweb.New(t, testdb.New(t, testdb.SQLite), applock.Timeout(0))
	g := serve(t, writes(s), idempotent(t, s.DB, false), lock(t, s.DB, applockgrpc.LockConfig{}))
	const key = "idempotency-key"
	require.NoError(t, g.call(t.Context(), "1", key, "used", key, "used").Err())
	for _, c := range []struct {
		code    codes.Code
		account string
		pairs   []string
	}{
		{codes.InvalidArgument, "1", nil},
		{codes.InvalidArgument, "1", []string{key, ""}},
		{codes.InvalidArgument, "1", []string{key, "a", key, "b"}},
		{codes.InvalidArgument, "1", []string{key, strings.Repeat("k", 256)}},
		{codes.InvalidArgument, "2", []string{key, "used"}},
		{codes.InvalidArgument, "\x00", []string{key, "k"}},
		{codes.InvalidArgument, strings.Repeat("1", 5000), []string{key, "k"}},
		{codes.PermissionDenied, "1", []string{key, "k", "tenant", ""}},
		{codes.Internal, "1", []string{key, "k", "tenant", strings.Repeat("t", 1025)}},
	} {
		require.Equal(t, c.code, g.call(t.Context(), c.account, c.pairs...).Code(), c.pairs)
	}
	require.EqualValues(t, 1, s.Effects())
	require.False(t, g.call(t.Context(), "1", key, "used", "tenant", "other").replayed)
	_, err := g.client.EmptyCall(t.Context(), &pb.Empty{})
	require.NoError(t, err)
}

func TestBusyNameIsUnavailable(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		s := testweb.New(t, d, applock.Timeout(0))
		for _, session := range []bool{false, d.Engine != testdb.SQLite} {
			g := serve(t, func(context.Context, string) error { return nil }, lock(t, s.DB, applockgrpc.LockConfig{Session: session}))
			require.NoError(t, applock.WithAppLock(s.Rival, "account:7", func(*gorm.DB) error {
				a := g.call(t.Context(), "7")
				require.Equal(t, codes.Unavailable, a.Code())
				require.NotContains(t, a.Message(), "account")
				return nil
			}))
			require.NoError(t, g.call(t.Context(), "7").Err())
		}
	})
}

func TestLostSessionLockIsAborted(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		proxied, proxy := d.Proxied(t)
		s := testweb.New(t, proxied, applock.Heartbeat(200*time.Millisecond))
		g := serve(t, func(ctx context.Context, _ string) error {
			proxy.Cut()
			<-ctx.Done()
			return ctx.Err()
		}, lock(t, s.DB, applockgrpc.LockConfig{Session: true}))
		require.Equal(t, codes.Aborted, g.call(t.Context(), "1").Code())
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

// Records outlive a deployment.
func TestStoredFormat(t *testing.T) {
	s := testweb.New(t, testdb.New(t, testdb.SQLite))
	op := once.Op{Resource: "!idempotency-grpc:acme:a+b", ID: "a b", Request: []byte("/grpc.testing.TestService/UnaryCall\n\x1a\x03\x12\x017")}
	_, _, err := once.Do(s.DB, op, func(*gorm.DB) ([]byte, error) { return []byte("\x12\x03ada"), nil })
	require.NoError(t, err)
	a := serve(t, writes(s), idempotent(t, s.DB, false)).call(t.Context(), "7", "idempotency-key", "a b")
	require.NoError(t, a.Err())
	require.Equal(t, "ada", a.response.GetUsername())
}

func TestBadConfig(t *testing.T) {
	db := testweb.New(t, testdb.New(t, testdb.SQLite)).DB
	for _, method := range []string{"/grpc.testing.TestService/Unary", "grpc.testing.TestService/UnaryCall", pb.TestService_FullDuplexCall_FullMethodName} {
		_, err := applockgrpc.Idempotent(db, applockgrpc.IdempotentConfig{Methods: []string{method}, Scope: tenantOf})
		require.ErrorContains(t, err, method)
	}
	tx := db.Begin()
	defer tx.Rollback()
	for cause, db := range map[string]*gorm.DB{"not open": nil, "in a transaction": tx, "not installed": testdb.New(t, testdb.SQLite).Open(t), "Names": db} {
		_, err := applockgrpc.Lock(db, applockgrpc.LockConfig{})
		require.ErrorContains(t, err, cause)
	}
}

func TestStatus(t *testing.T) {
	require.Equal(t, codes.OK, applockgrpc.Status(nil).Code())
	for err, code := range map[error]codes.Code{
		applock.ErrDeadlock: codes.Unavailable, applock.ErrCommitUnknown: codes.Unknown, applock.ErrCanceled: codes.Canceled,
		errors.Join(applock.ErrCanceled, context.DeadlineExceeded): codes.DeadlineExceeded, applock.ErrStaleSnapshot: codes.Internal,
	} {
		s := applockgrpc.Status(fmt.Errorf("secret: %w", err))
		require.Equal(t, code, s.Code())
		require.NotContains(t, s.Message(), "secret")
	}
}
