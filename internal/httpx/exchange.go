package httpx

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/txn"
)

// Exchange is one request on its way through one middleware, whose handler runs in a transaction.
type Exchange struct {
	m *Middleware
	w http.ResponseWriter
	r *http.Request
	// outer is the exchange of the next middleware out, and joined is the one whose transaction this shares.
	outer, joined *Exchange
	buffer        buffer
	tx            *gorm.DB
	// framework is the writer that the handler may use in place of the buffer.
	framework statusWriter

	silent    bool // the handler wrote nothing to the buffer
	bypassed  bool // it answered through framework
	abandoned bool // it returned an error to Serve
	spoiled   bool // the transaction has writes of an inner exchange that failed
}

// statusWriter is gin's ResponseWriter, which some adapters leave in the handler's hands.
type statusWriter interface {
	Header() http.Header
	Status() int
	Written() bool
}

type exchangeKey struct{}

func exchangeOf(r *http.Request) *Exchange {
	x, _ := r.Context().Value(exchangeKey{}).(*Exchange)
	return x
}

// find returns the innermost exchange, from x outwards, that matches.
func (x *Exchange) find(matches func(*Exchange) bool) *Exchange {
	for x != nil && !matches(x) {
		x = x.outer
	}
	return x
}

// Inside reports whether r is in a transaction of the named package's middleware.
func Inside(r *http.Request, pkg string) bool { return ofPackage(r, pkg) != nil }

func ofPackage(r *http.Request, pkg string) *Exchange {
	return exchangeOf(r).find(func(x *Exchange) bool { return x.m.Package == pkg })
}

// Tx returns the transaction of the named package's middleware, or else the other's, or nil.
func Tx(r *http.Request, pkg string) *gorm.DB {
	if x := cmp.Or(ofPackage(r, pkg), exchangeOf(r)); x != nil {
		return x.tx
	}
	return nil
}

var errInTransaction = fmt.Errorf("%w: the request's context has a transaction that no middleware began, so the response could be sent before its commit; "+
	"call Run inside the middleware, or pass applock.Detach(ctx)", applock.ErrInvalid)

// Exchange prepares to hold back a response of up to limit bytes.
func (m *Middleware) Exchange(w http.ResponseWriter, r *http.Request, limit int64) (*Exchange, error) {
	x := &Exchange{m: m, w: w, r: r, outer: exchangeOf(r), buffer: buffer{limit: limit}}
	// All handles from one gorm.Open have the same callbacks.
	x.joined = x.outer.find(func(outer *Exchange) bool { return outer.m.DB.Callback() == m.DB.Callback() })
	if !x.Joins() && txn.InContextOf(x.DB()) {
		return nil, errInTransaction
	}
	x.framework, _ = w.(statusWriter)
	if x.framework == nil && x.outer != nil {
		x.framework = x.outer.framework
	}
	return x, nil
}

// Joins reports whether outer middleware has begun a transaction on the same database.
func (x *Exchange) Joins() bool { return x.joined != nil }

// DB is the handle to lock on, with the request's context.
func (x *Exchange) DB() *gorm.DB {
	if x.Joins() {
		return x.joined.tx.WithContext(x.r.Context())
	}
	return x.m.DB.WithContext(x.r.Context())
}

var (
	errRollback = errors.New("applock: the handler's answer is a failure")
	errSpoiled  = errors.New("applock: inner middleware failed, and with DisableNestedTransaction only a full rollback undoes its writes")
)

// Run calls next in tx, and returns an error unless commits accepts the response. body is as for [Call].
func (x *Exchange) Run(tx *gorm.DB, next http.Handler, body []byte, commits func(Response) bool) (Response, error) {
	x.tx = tx
	x.buffer.outer, x.buffer.header = x.w.Header().Clone(), x.w.Header().Clone()
	accepted := false
	defer func() {
		if !accepted && x.Joins() && tx.DisableNestedTransaction {
			x.joined.spoiled = true
		}
	}()

	err := x.call(next, body)
	response := x.buffer.response
	switch {
	case err != nil:
		return response, err
	case x.abandoned || !commits(x.asSent()):
		return response, errRollback
	case x.spoiled && response.Status >= http.StatusBadRequest:
		return response, errRollback
	case x.spoiled:
		return response, errSpoiled
	}
	accepted = true
	return response, nil
}

// call runs the handler, and settles its response.
func (x *Exchange) call(next http.Handler, body []byte) error {
	var statusBefore int
	if x.framework != nil {
		statusBefore = x.framework.Status()
	}
	Call(context.WithValue(x.tx.Statement.Context, exchangeKey{}, x), next, &x.buffer, x.r, body)
	x.silent = x.buffer.response.Status == 0
	if x.silent && !x.abandoned {
		x.m.warnOfSilence(x.r)
		x.bypassed = x.framework != nil && (x.framework.Written() || x.framework.Status() != statusBefore)
	}
	if x.bypassed {
		x.buffer.WriteHeader(x.framework.Status())
	}
	return x.buffer.settle()
}

// asSent returns the status and headers that the client gets from the handler.
func (x *Exchange) asSent() Response {
	if !x.bypassed {
		return x.buffer.response
	}
	sent := buffer{outer: x.buffer.outer, header: x.framework.Header()}
	sent.WriteHeader(x.framework.Status())
	return sent.response
}

// Finish answers the request. err is the result of the transaction, which has ended.
func (x *Exchange) Finish(err error) {
	response := x.buffer.response
	switch {
	case x.abandoned && x.silent:
		response.setHeaders(x.w.Header()) // the caller of Serve answers
	case x.abandoned && (response.Status < http.StatusBadRequest || !errors.Is(err, errRollback)):
		// The response is of no use, and the caller of Serve answers.
	case err == nil || errors.Is(err, errRollback):
		if !x.bypassed {
			response.Send(x.w)
		}
	case x.bypassed && x.framework.Written():
		x.m.Report(x.r, err)
	default:
		x.m.Fail(x.w, x.r, err)
	}
}

// Serve calls next inside middleware. If it fails, each transaction that middleware began rolls back.
func Serve(w http.ResponseWriter, r *http.Request, middleware func(http.Handler) http.Handler, next func(http.ResponseWriter, *http.Request) error) error {
	var err error
	outer := exchangeOf(r)
	middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		err = next(w, r)
		for x := exchangeOf(r); err != nil && x != nil && x != outer; x = x.outer {
			x.abandoned = true
		}
	})).ServeHTTP(w, r)
	return err
}
