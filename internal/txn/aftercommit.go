package txn

import (
	"database/sql"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

var errUnseenCommit = fmt.Errorf("%w: the plugin cannot see this transaction's commit; "+
	"begin it with WithAppLock instead of Transaction or Begin, or open the pool with applock.Connector", lock.ErrUnsupported)

// AfterCommit has fn run once the caller's transaction has committed.
func AfterCommit(a *acquire.Attempt, fn func()) error {
	if err := gormx.CheckTx(a.Joined); err != nil {
		return err
	} else if !seesEnd(a) {
		return errUnseenCommit
	}
	t, err := Join(a)
	if err != nil {
		return err
	}
	return t.afterCommit.add(fn)
}

// seesEnd reports whether whatever ends the caller's transaction will call [Transaction.ended].
func seesEnd(a *acquire.Attempt) bool {
	t := On(a.Joined)
	_, watched := a.Joined.(*watchedTx)
	return (t != nil && t.interrupt != nil) || watched || gormx.IsDefaultTransaction(a.Joined) || connector.TxOf(a.DB, a.Joined) != nil
}

// HasAfterCommit reports whether any function waits for t's commit.
func (t *Transaction) HasAfterCommit() bool {
	t.afterCommit.mu.Lock()
	defer t.afterCommit.mu.Unlock()
	return len(t.afterCommit.fns) > 0
}

// commitFuncs are the functions that wait for a transaction's commit.
type commitFuncs struct {
	mu  sync.Mutex
	fns []func()
	// marks are the savepoints that were set after the first function, oldest first.
	marks []savepointMark
	taken bool
}

// savepointMark says how many functions a rollback to a savepoint keeps.
type savepointMark struct {
	name string
	keep int
}

func (c *commitFuncs) add(fn func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.taken {
		return lock.Wrap(lock.ErrNoTransaction, sql.ErrTxDone)
	}
	c.fns = append(c.fns, fn)
	return nil
}

// take returns the functions, and refuses further ones.
func (c *commitFuncs) take() (fns []func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	fns, c.fns, c.marks, c.taken = c.fns, nil, nil, true
	return fns
}

// savepointSQL matches every engine's way to set, release and roll back to a savepoint. GORM's
// nested Transaction has no hook, so its SQL is all that the plugin sees of it.
var savepointSQL = regexp.MustCompile(`(?is)^(?:\s|/\*.*?\*/|--[^\n]*\n)*(savepoint|save|release|rollback)\b` +
	`(?:\s+(?:work|transaction|tran)\b)?(?:\s+to\b)?(?:\s+savepoint\b)?\s*["'\[\x60]?([^\s;"'\]\x60]*)`)

// noteSQL follows a statement that has succeeded, and drops the functions that it rolled back.
func (c *commitFuncs) noteSQL(statement string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.fns) == 0 {
		return
	}
	match := savepointSQL.FindStringSubmatch(statement)
	if match == nil {
		return
	}
	verb, name := strings.ToLower(match[1]), strings.ToLower(match[2])
	if strings.HasPrefix(verb, "save") {
		c.marks = append(c.marks, savepointMark{name, len(c.fns)})
		return
	}
	// The newest of a name counts. One without a mark is older than every function.
	i := len(c.marks) - 1
	for i >= 0 && c.marks[i].name != name {
		i--
	}
	switch {
	case verb == "release":
		c.marks = c.marks[:max(i, 0)]
	case i < 0:
		c.fns, c.marks = nil, nil
	default:
		c.fns, c.marks = c.fns[:c.marks[i].keep], c.marks[:i+1]
	}
}

// runInOrder runs every function, even after one has panicked: the commit stands.
func runInOrder(fns []func()) {
	for _, fn := range slices.Backward(fns) {
		defer fn()
	}
}
