package differential

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// twin is one of the two databases.
type twin struct {
	schema *schema
	locks  bool
	db     *gorm.DB
	admin  *gorm.DB // has no plugins
	keys   []key    // of the rows that every statement starts from
}

// outcome is all that one statement did.
type outcome struct {
	form          string
	mayRefuse     bool
	err           error
	affected      []int64
	returned      []string
	calls, sql    []string
	before, after rows
	granted       map[applock.Claim]bool
	notHeld       []string
}

func (o outcome) wasGranted(c applock.Claim) bool {
	return o.granted[c] || o.granted[applock.Claim{Resource: c.Resource, Mode: applock.Exclusive}]
}

func (o outcome) grantedNames() (names []string) {
	for c := range o.granted {
		names = append(names, c.Resource)
	}
	slices.Sort(names)
	return names
}

func newTwin(t *testing.T, d *testdb.Database, s *schema, locks bool) *twin {
	w := &twin{schema: s, locks: locks, admin: d.Open(t)}
	w.createTables(t) // first, as an open SQLite connection may remember the last round's
	w.chooseKeys()
	w.db = d.Open(t, &gorm.Config{SkipDefaultTransaction: s.skipTransaction, PrepareStmt: s.prepare,
		NowFunc: func() time.Time { return now }, Logger: recorder{logger.Discard}})
	if s.neighbour.register != nil && !s.neighbour.late {
		require.NoError(t, s.neighbour.register(w))
	}
	if locks {
		require.NoError(t, w.db.Use(applock.New(applock.Observe(recorder{}))))
	}
	if s.neighbour.late {
		require.NoError(t, s.neighbour.register(w))
	}
	return w
}

func (w *twin) createTables(t *testing.T) {
	for _, statement := range w.schema.ddl() {
		require.NoError(t, w.admin.Exec(statement).Error, statement)
	}
}

// run fills the tables and runs the seed's statement: alone, or in a transaction, maybe with a second.
func (w *twin) run(t *testing.T, seed uint64) outcome {
	g := newGenerator(w, seed)
	w.fill(t, g.Rand)
	g.before = w.read(t, w.admin)
	db := w.db.WithContext(context.WithValue(t.Context(), generatorKey{}, g))
	if g.IntN(3) > 0 {
		g.err = g.statement(db)
	} else {
		g.form = "in a transaction: "
		err := db.Transaction(func(tx *gorm.DB) error { return w.inTransaction(t, g, tx) })
		if g.err == nil {
			g.err = err
		}
	}
	g.after = w.read(t, w.admin)
	return g.outcome
}

func (w *twin) inTransaction(t *testing.T, g *generator, tx *gorm.DB) error {
	if g.err = g.statement(tx); errors.Is(g.err, applock.ErrUnsupported) {
		return nil // a rollback would hide what the refused statement changed
	}
	if g.err == nil && g.IntN(2) == 0 {
		g.form += ", then "
		g.err = g.statement(tx)
	}
	if g.err == nil && w.locks {
		quiet := tx.Session(&gorm.Session{Logger: logger.Discard})
		g.notHeld = w.schema.unlocked(g.before, w.read(t, quiet), func(c applock.Claim) bool {
			mode, err := applock.Held(quiet, c.Resource)
			require.NoError(t, err)
			return mode == c.Mode || mode == applock.Exclusive
		})
	}
	return g.err
}

// recorder notes a statement's SQL and locks in the generator of its context.
type recorder struct{ logger.Interface }

func (recorder) Trace(ctx context.Context, _ time.Time, result func() (string, int64), _ error) {
	if g, ok := ctx.Value(generatorKey{}).(*generator); ok {
		sql, affected := result()
		g.sql = append(g.sql, fmt.Sprintf("%s [%d]", sql, affected))
	}
}

func (recorder) Observe(ctx context.Context, e applock.Event) {
	if g, ok := ctx.Value(generatorKey{}).(*generator); ok && e.Kind == applock.EventResult && e.Err == nil {
		for _, c := range e.Locks {
			g.granted[c] = true
		}
	}
}
