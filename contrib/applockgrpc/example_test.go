package applockgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/glebarez/sqlite"
	"google.golang.org/grpc"
	_ "google.golang.org/grpc/health/grpc_health_v1" // stands for your generated code
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/contrib/applockgrpc"
	"github.com/gorm-applock/applock/once"
)

const withdrawMethod = "/grpc.health.v1.Health/Check"

// tenantOf stands for what the application's authentication has established.
func tenantOf(context.Context) string { return "acme" }

func accountOf(_ context.Context, _ string, request any) []string {
	if r, ok := request.(interface{ GetAccountId() int64 }); ok {
		return []string{applock.Name("account", r.GetAccountId())}
	}
	return nil
}

func newServer(db *gorm.DB) (*grpc.Server, error) {
	locked, err := applockgrpc.Lock(db, applockgrpc.LockConfig{Names: accountOf})
	if err != nil {
		return nil, err
	}
	idempotent, err := applockgrpc.Idempotent(db, applockgrpc.IdempotentConfig{Methods: []string{withdrawMethod}, Scope: tenantOf})
	if err != nil {
		return nil, err
	}
	return grpc.NewServer(grpc.ChainUnaryInterceptor(idempotent, locked)), nil
}

func Example() {
	db, err := gorm.Open(sqlite.Open("file:accounts?mode=memory&cache=shared"))
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(db.Use(applock.New()), once.Migrate(db)); err != nil {
		log.Fatal(err)
	}
	server, err := newServer(db)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Stop()
	fmt.Println("ready to register services")
	// Output: ready to register services
}
