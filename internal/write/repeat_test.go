package write

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/engine/postgres"
	"github.com/gorm-applock/applock/internal/lock"
)

// state is an error of PostgreSQL.
type state string

func (s state) Error() string    { return string(s) }
func (s state) SQLState() string { return string(s) }

var errFence = errors.New("invalid integer " + engine.FenceMark)

func attemptOnPostgres() *acquire.Attempt {
	return &acquire.Attempt{Route: acquire.Route{Pool: &acquire.Pool{Engine: new(postgres.Engine)}}, Budget: acquire.NewBudget(context.Background(), 0)}
}

func TestOnlyFailuresThatLocksCauseAreRepeated(t *testing.T) {
	a := attemptOnPostgres()
	for err, want := range map[error]failure{
		nil: final, gorm.ErrDuplicatedKey: final, lock.ErrTimeout: final, lock.ErrStaleSnapshot: final, state("55P03"): final,
		state("40P01"): lostRace, state("40001"): lostRace, lock.ErrDeadlock: lostRace,
		fmt.Errorf("wrapped: %w", errRowMoved): missedRow, errFence: metRow,
	} {
		assert.Equal(t, want, failureOf(a, err), "%v", err)
	}
	a.Intercepts = append(a.Intercepts, func(context.Context, []lock.Lock) error { return nil })
	assert.Equal(t, final, failureOf(a, lock.ErrDeadlock), "it may be a test's")
}

// failing is a write whose tries fail with the given errors, and then succeed.
type failing struct {
	errs          []error
	unharmed      bool
	tries, gaveUp int
}

func (f *failing) try(db *gorm.DB) bool {
	if f.tries < len(f.errs) {
		db.Error, db.RowsAffected = f.errs[f.tries], 1
	}
	f.tries++
	return f.unharmed
}

func (*failing) reset(*gorm.DB, error) error { return nil }
func (f *failing) giveUp(*gorm.DB, bool)     { f.gaveUp++ }

func TestWriteIsRepeatedWhileThatLosesNothing(t *testing.T) {
	times := func(n int, err error) (errs []error) {
		for range n {
			errs = append(errs, err)
		}
		return errs
	}
	for name, c := range map[string]struct {
		write            failing
		alone, unlimited bool
		tries, gaveUp    int
		succeeds         bool
	}{
		"alone, each kind":          {failing{errs: []error{errRowMoved, errFence, state("40P01")}}, true, false, 4, 0, true},
		"alone, until the timeout":  {failing{errs: times(20, errRowMoved)}, true, true, 21, 0, true},
		"alone, with no time":       {failing{errs: times(20, errRowMoved)}, true, false, 1 + minRestarts, 1, false},
		"alone, a hidden row":       {failing{errs: times(20, errFence)}, true, true, maxMetRows, 1, false},
		"alone, its own error":      {failing{errs: []error{gorm.ErrDuplicatedKey}}, true, true, 1, 0, false},
		"in place, unharmed":        {failing{errs: []error{errRowMoved}, unharmed: true}, false, true, 2, 0, true},
		"in place, again and again": {failing{errs: times(20, errFence), unharmed: true}, false, true, 1 + minRestarts, 1, false},
		"in place, half written":    {failing{errs: []error{errRowMoved}}, false, true, 1, 1, false},
		"in place, a deadlock":      {failing{errs: []error{state("40P01")}, unharmed: true}, false, true, 1, 0, false},
	} {
		a, db := attemptOnPostgres(), &gorm.DB{}
		if c.unlimited {
			a.Budget = acquire.NewBudget(t.Context(), lock.Forever)
		}
		s := &statement{stmt: &gorm.Statement{}, rows: &rowLocks{Attempt: a}, canBeginAgain: c.alone}
		s.repeat(db, &c.write)
		assert.Equal(t, []int{c.tries, c.gaveUp}, []int{c.write.tries, c.write.gaveUp}, name)
		assert.Equal(t, c.succeeds, db.Error == nil && db.RowsAffected == 0, name)
	}
}
