package txstate

import (
	"errors"
	"strings"
)

// savepoints has the functions that wait for the commit, and what a rollback to a savepoint does to them.
type savepoints struct {
	afterCommit []func()
	taken       bool
	// marks are the savepoints that were set after the first function or since the transaction was
	// shared or locked, oldest first.
	marks []mark
	// othersRows says that another goroutine had rows open when this turn began.
	othersRows bool
}

type mark struct {
	name string
	// keep is how many functions a rollback to the savepoint keeps.
	keep int
	// goroutine has set the savepoint, in a shared or locked transaction. overrun says that another has used the transaction since.
	goroutine string
	overrun   bool
}

// AfterCommit has fn run once the transaction has committed.
func (r *Record) AfterCommit(fn func()) error {
	r.noteUse()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.savepoints.taken {
		return errEnded
	}
	r.savepoints.afterCommit = append(r.savepoints.afterCommit, fn)
	return nil
}

func (r *Record) hasAfterCommit() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.savepoints.afterCommit) > 0
}

// takeAfterCommit returns the functions, and refuses further ones.
func (r *Record) takeAfterCommit() []func() {
	r.mu.Lock()
	defer r.mu.Unlock()
	fns := r.savepoints.afterCommit
	r.savepoints = savepoints{taken: true}
	return fns
}

// runInOrder runs every function, even after one has panicked: the commit stands.
func runInOrder(fns []func()) {
	for i := len(fns) - 1; i >= 0; i-- {
		defer fns[i]()
	}
}

var errOverrun = errors.New("a nested transaction was rolled back while another goroutine used the same transaction, " +
	"which would have undone that one's work; nest from one goroutine at a time, or give a goroutine applock.Detach(ctx)")

// NoteSavepoint follows a statement that has succeeded, and drops the functions that it rolled back.
// If it has undone another goroutine's writes, the whole transaction is rolled back.
func (r *Record) NoteSavepoint(statement string) error {
	r.mu.Lock()
	overrun := r.savepoints.note(statement, r.followsGoroutines())
	r.mu.Unlock()
	if !overrun {
		return nil
	}
	r.Abort(errOverrun)
	return errOverrun
}

func (s *savepoints) note(statement string, shared bool) (overrun bool) {
	if len(s.afterCommit) == 0 && !shared {
		return false
	}
	match := savepointSQL.FindStringSubmatch(statement)
	if match == nil {
		return false
	}
	verb, name := strings.ToLower(match[1]), strings.ToLower(match[2])
	if strings.HasPrefix(verb, "save") {
		m := mark{name: name, keep: len(s.afterCommit), overrun: s.othersRows}
		if shared {
			m.goroutine = GoroutineID()
		}
		s.marks = append(s.marks, m)
		return false
	}
	// The newest of a name counts. One without a mark is older than every function.
	i := len(s.marks) - 1
	for i >= 0 && s.marks[i].name != name {
		i--
	}
	switch {
	case verb == "release":
		s.marks = s.marks[:max(i, 0)]
	case i < 0:
		s.afterCommit, s.marks = nil, nil
	default:
		s.afterCommit, s.marks = s.afterCommit[:s.marks[i].keep], s.marks[:i+1]
		return s.marks[i].overrun
	}
	return false
}
