package applockgrpc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// LockConfig sets up [Lock]. Only Names is required.
type LockConfig struct {
	// Names returns the names to lock for a request to a full method name. With none, the call
	// passes through. An invalid name is InvalidArgument, so return "" to refuse a call.
	Names func(ctx context.Context, method string, request any) []string
	// Session takes session locks, one after another in byte order, each within the timeout. There
	// is no transaction, and a lost lock ends the call's context. Inside the transaction of another
	// interceptor, the names are locked in that instead, as they must last until its commit.
	Session bool
	// Options apply to the locks. A handler runs only once, so [applock.Retry] has no effect.
	Options []applock.Option

	_ struct{}
}

// Lock returns an interceptor that runs a call under the locks that config names. db must have the
// applock plugin.
func Lock(db *gorm.DB, config LockConfig) (grpc.UnaryServerInterceptor, error) {
	opts := append(slices.Clone(config.Options), applock.Retry(0))
	if err := checkDB(db, opts); err != nil {
		return nil, err
	}
	if config.Names == nil {
		return nil, fmt.Errorf("%w: LockConfig.Names is nil", applock.ErrInvalid)
	}
	if config.Session {
		err := applock.WithSessionLock(db.Session(&gorm.Session{DryRun: true}), "applockgrpc", func(context.Context) error { return nil }, opts...)
		if err != nil {
			return nil, err
		}
	}
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		names := config.Names(ctx, info.FullMethod, request)
		if len(names) == 0 {
			return handler(ctx, request)
		}
		c := newCall(ctx, db, request, info, handler)
		switch err := check(db, names, opts); {
		case errors.Is(err, applock.ErrInvalid), errors.Is(err, applock.ErrTooManyLocks):
			return nil, status.Error(codes.InvalidArgument, "the request names an invalid resource, or too many")
		case config.Session && !c.joins:
			return c.finish(c.runInSession(ctx, slices.Compact(slices.Sorted(slices.Values(names))), opts))
		default:
			return c.finish(applock.WithAppLocks(c.db, names, c.runIn, opts...))
		}
	}, nil
}

func (c *call) runInSession(ctx context.Context, names []string, opts []applock.Option) error {
	if len(names) == 0 {
		return c.run(ctx)
	}
	return applock.WithSessionLock(c.db.WithContext(ctx), names[0], func(ctx context.Context) error {
		return c.runInSession(ctx, names[1:], opts)
	}, opts...)
}
