package applock

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// transaction is a database transaction in which the plugin has locked.
type transaction struct {
	holder
	plugin *Plugin
	ctx    context.Context
	tx     gorm.Tx
	// server is tx, past GORM's callbacks and statement cache.
	server engine.Conn

	// conn is set if the plugin must make the connection fit for reuse afterwards, and
	// borrowed if it is the caller's to close.
	conn     *sql.Conn
	borrowed bool
	// These are set if the plugin began the transaction.
	interrupt    context.CancelFunc
	setIsolation bool

	// writes counts GORM's writes, so that a statement can tell whether its hooks made any.
	writes atomic.Int64

	// The holder's mutex guards the rest.
	inherited  *lasting
	savepoints int
	inDoubt    bool
	// doom is why the transaction must not commit.
	doom error
	// lastErr returns the error, if any, of the last statement; see verify.
	lastErr func() error
}

// transactionOn returns the plugin's record of the transaction that source is, or nil.
func (p *Plugin) transactionOn(source gorm.ConnPool) *transaction {
	source, _ = gormx.Unwrap(source)
	tx, ok := source.(gorm.Tx)
	if !ok {
		return nil
	}
	known, _ := p.holders.Load(tx)
	t, _ := known.(*transaction)
	return t
}

// enter takes the request's locks in the caller's transaction or, if there is none, in
// a new one, which the caller must then end.
func (r *request) enter() (*transaction, error) {
	if r.joined == nil {
		return r.begin()
	}
	t, err := r.join()
	if err != nil {
		return nil, err
	}
	return t, t.acquire(r)
}

// acquire takes r's locks in a transaction that is already open.
func (t *transaction) acquire(r *request) error {
	if err := t.verify(); err != nil {
		return err
	}
	added, total, disorder := t.compare(r.locks)
	if total > r.maxLocks {
		return r.tooMany(total)
	}
	if disorder != nil {
		r.audience().tell(Event{Kind: EventOrder, Err: disorder}, r.locks)
		if r.strict {
			return disorder
		}
	}
	send := r.locks
	if t.pool.traits.SurvivesSavepoints {
		send = added
	}
	err := r.observed(func() (bool, error) {
		ctx, cancel := r.serverContext()
		defer cancel()
		answer, err := t.send(ctx, r, send, true)
		if err != nil {
			// The transaction may hold some of the locks, or none at all any more.
			if refusal, ok := errors.AsType[*Error](err); ok && errors.Is(err, ErrTimeout) {
				// ErrTimeout would promise a transaction that can go on.
				refusal.Code, refusal.Err = int(engine.Invalid), errServerSilent
			}
			t.abort(err, true)
			return false, err
		}
		if answer.Code < engine.Granted {
			err := r.refusal(StageServer, answer)
			if answer.Code == engine.Deadlock {
				t.condemn(err)
				t.suspect(func() error { return err })
			}
			return false, err
		}
		return answer.Code == engine.GrantedAfterWait, nil
	})
	if err == nil {
		t.announce(r)
	}
	return err
}

var errServerSilent = errors.New("applock: the server did not answer in time, so the transaction was rolled back")

// send asks the server for locks, which are all or some of r's, and records a grant.
func (t *transaction) send(ctx context.Context, r *request, locks []lock.Lock, joined bool) (engine.Answer, error) {
	answer := engine.Answer{Code: engine.Granted}
	// Where one lock stands for all, it is taken even before the names are known.
	if len(locks) > 0 || (t.pool.traits.Serial && len(r.locks) == 0) {
		var err error
		request := engine.Request{Locks: locks, Joined: joined, AllowStale: r.allowStale}
		if answer, err = t.ask(ctx, r, r.on(t.tx), request); err != nil || answer.Code < engine.Granted {
			return answer, err
		}
	}
	t.record(r)
	return answer, nil
}

// inherit gives a request the options of the call whose fn it is made in.
func (t *transaction) inherit(options *lasting) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.inherited != nil {
		*options = *t.inherited
	}
}

// bequeath sets what inherit gives, and returns what it gave before.
func (t *transaction) bequeath(options *lasting) *lasting {
	t.mu.Lock()
	defer t.mu.Unlock()
	options, t.inherited = t.inherited, options
	return options
}

// connPool is what GORM's statements in the transaction run on.
func (t *transaction) connPool(r *request) gorm.ConnPool {
	if r.prepared != nil {
		return &gorm.PreparedStmtTX{Tx: t.tx, PreparedStmtDB: r.prepared}
	}
	return t.tx
}

// condemn keeps the plugin from committing t, or locking in it again.
func (t *transaction) condemn(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.doom == nil {
		t.doom = fmt.Errorf("applock: the transaction cannot commit: %w", cause)
	}
}

// abort rolls t back at once, whoever began it, so that every later statement fails.
func (t *transaction) abort(cause error, inDoubt bool) {
	t.condemn(cause)
	t.mu.Lock()
	t.inDoubt = t.inDoubt || inDoubt
	t.mu.Unlock()
	if err := t.await(t.tx.Rollback); err != nil && !errors.Is(err, sql.ErrTxDone) {
		t.mu.Lock()
		t.inDoubt = true
		t.mu.Unlock()
	}
}
