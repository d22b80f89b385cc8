package applockgrpc

import (
	"context"
	"fmt"
	"log/slog"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

type txKey struct{}

// Tx returns the call's transaction, or nil if it has none. The handler must do all its reads and
// writes through it, or through ctx under [applock.JoinContext]. It must not commit it or roll it back.
func Tx(ctx context.Context) *gorm.DB {
	tx, _ := ctx.Value(txKey{}).(*gorm.DB)
	return tx
}

// check returns the plugin's objection to names or opts, and sends no statement.
func check(db *gorm.DB, names []string, opts []applock.Option) error {
	return applock.WithAppLocks(db.Session(&gorm.Session{DryRun: true}), names, func(*gorm.DB) error { return nil }, opts...)
}

func checkDB(db *gorm.DB, opts []applock.Option) error {
	if db == nil || db.Config == nil || db.Statement == nil {
		return fmt.Errorf("%w: db is not open", applock.ErrInvalid)
	}
	if _, inTransaction := db.Statement.ConnPool.(gorm.TxCommitter); inTransaction {
		return fmt.Errorf("%w: db is in a transaction, so responses would be sent before their commit", applock.ErrInvalid)
	}
	return check(db, []string{"applockgrpc"}, opts)
}

// call is one call on its way through one interceptor.
type call struct {
	// db is the handle to lock on, and joins says that it is an outer interceptor's transaction.
	db      *gorm.DB
	joins   bool
	method  string
	request any
	handler grpc.UnaryHandler

	response   any
	handlerErr error
}

func newCall(ctx context.Context, db *gorm.DB, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) *call {
	c := &call{method: info.FullMethod, request: request, handler: handler}
	// All handles from one gorm.Open have the same callbacks.
	if tx := Tx(ctx); tx != nil && tx.Callback() == db.Callback() {
		db, c.joins = tx, true
	}
	c.db = db.WithContext(ctx)
	return c
}

func (c *call) run(ctx context.Context) error {
	c.response, c.handlerErr = c.handler(ctx, c.request)
	return c.handlerErr
}

func (c *call) runIn(tx *gorm.DB) error {
	return c.run(context.WithValue(tx.Statement.Context, txKey{}, tx))
}

// finish returns what the client gets. err is the result of the locks, which have ended.
func (c *call) finish(err error) (any, error) {
	if err == nil {
		return c.response, nil
	}
	if c.handlerErr != nil && !isOurs(err) { // outer interceptors may know it
		return nil, c.handlerErr
	}
	s := Status(err)
	if s.Code() == codes.Internal || s.Code() == codes.Unknown {
		slog.ErrorContext(c.db.Statement.Context, "applockgrpc: call failed", "method", c.method, "error", err)
	}
	return nil, statusError{s, err}
}
