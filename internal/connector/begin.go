package connector

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"reflect"
	"strings"
)

// Batch is how a server takes several statements in one message: between Open and Close.
type Batch struct{ Open, Close string }

// Join makes one message of the statements.
func (b Batch) Join(statements ...string) string {
	return b.Open + strings.Join(statements, "; ") + b.Close
}

// Offer asks a connection to hold BEGIN back, and send it with the lock statement.
type Offer struct {
	Batch
	// Accepted is set by a connection that agrees.
	Accepted bool
	// Begun is to be set once BeginTx has returned. Earlier statements are another wrapper's.
	Begun bool
	// Release, if set, returns a query to send with COMMIT or ROLLBACK, or "". Released is called if
	// that gives a row.
	Release  func() string
	Released func()
}

type offerKey struct{}

// In returns a context for BeginTx that makes the offer.
func (o *Offer) In(ctx context.Context) context.Context { return context.WithValue(ctx, offerKey{}, o) }

// isolation has the levels that both drivers accept.
var isolation = map[sql.IsolationLevel]string{
	sql.LevelDefault:         "",
	sql.LevelReadUncommitted: " ISOLATION LEVEL READ UNCOMMITTED",
	sql.LevelReadCommitted:   " ISOLATION LEVEL READ COMMITTED",
	sql.LevelRepeatableRead:  " ISOLATION LEVEL REPEATABLE READ",
	sql.LevelSerializable:    " ISOLATION LEVEL SERIALIZABLE",
}

// begin starts the driver's transaction, or one that stands in for it. That takes a driver whose BeginTx
// is known to do nothing but send BEGIN. A wrapper's may set a tenant or start a span.
func (c *conn) begin(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	offer, offered := ctx.Value(offerKey{}).(*Offer)
	level, known := isolation[sql.IsolationLevel(opts.Isolation)]
	if offered && known && !opts.ReadOnly {
		switch own := packageOf(c.contextConn); {
		case strings.HasPrefix(own, "github.com/jackc/pgx/"):
			c.unsent, offer.Accepted = unsent{"BEGIN" + level, offer, false}, true
			return postgresTx{c, ctx}, nil
		case own == "github.com/go-sql-driver/mysql":
			c.unsent, offer.Accepted = unsent{mysqlBegin(level), offer, true}, true
			return mysqlTx{c, ctx, offer}, nil
		}
	}
	return c.contextConn.BeginTx(ctx, opts)
}

func packageOf(c driver.Conn) string {
	return reflect.Indirect(reflect.ValueOf(c)).Type().PkgPath()
}

// unsent is a BEGIN that waits for the next statement. The zero value is none.
type unsent struct {
	begin string
	offer *Offer
	// withQuery says that the lock statement is a query. Otherwise it is sent with Exec.
	withQuery bool
}

// carry returns the message for a statement, which has a BEGIN that was held back if it can take one.
// Otherwise it sends that BEGIN.
func (c *conn) carry(ctx context.Context, statement string, args []driver.NamedValue, isQuery bool) (string, error) {
	u := c.unsent
	// A message with parameters holds one statement, and a compound statement does not allow every kind.
	if u.offer == nil || len(args) > 0 || isQuery != u.withQuery || isQuery && !u.offer.Begun {
		return statement, c.sendBegin(ctx)
	}
	c.unsent = unsent{}
	return u.offer.Join(u.begin, statement), nil
}

// sendBegin sends a BEGIN that was held back, by itself.
func (c *conn) sendBegin(ctx context.Context) error {
	u := c.unsent
	if u.offer == nil {
		return nil
	}
	_, err := c.contextConn.(directConn).ExecContext(ctx, u.offer.Join(u.begin), nil)
	if err == nil {
		c.unsent = unsent{}
	}
	return err
}

// end sends what ends the transaction, which may never have begun.
func (c *conn) end(ctx context.Context, statement string) error {
	c.unsent = unsent{}
	_, err := direct{c}.ExecContext(ctx, statement, nil)
	return err
}
