package applock_test

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
)

// likePlainGORM runs a write on the seeded models without the plugin and then with it. Both must
// change the same rows, and the second must be granted the names.
func (w *world) likePlainGORM(rows int, names string, write func(db *gorm.DB) *gorm.DB) {
	w.Helper()
	w.seed()
	plain := write(w.Open(w))
	require.NoError(w, plain.Error, "plain GORM")
	require.EqualValues(w, rows, plain.RowsAffected, "plain GORM")
	want := w.contents()

	w.seed()
	db, events := w.recordedPool()
	w.wroteRows(rows, write(db))
	assert.Equal(w, want, w.contents())
	assert.Subset(w, events.granted(), strings.Fields(names))
}

func (w *world) recordedPool(opts ...applock.Option) (*gorm.DB, *recorder) {
	events := &recorder{}
	return w.pool(append(opts, applock.Observe(events))...), events
}

func (w *world) wroteRows(want int, result *gorm.DB) bool {
	w.Helper()
	return assert.NoError(w, result.Error) && assert.EqualValues(w, want, result.RowsAffected)
}

// tableOfRows creates the table of a slice of records, and stores them without locks.
func (w *world) tableOfRows(records any) {
	w.Helper()
	require.NoError(w, w.rival.Migrator().CreateTable(records))
	require.NoError(w, w.unlocked().CreateInBatches(records, 500).Error)
}

func (w *world) countWhere(model any, condition string, args ...any) int {
	w.Helper()
	var n int64
	require.NoError(w, w.rival.Model(model).Where(condition, args...).Count(&n).Error)
	return int(n)
}

func (w *world) amountOfLine(id int) int {
	w.Helper()
	var stored line
	require.NoError(w, w.rival.Take(&stored, id).Error)
	return stored.Amount
}

// linesOfInvoices returns lines 1 to n, dealt out to invoices 1 to invoices.
func linesOfInvoices(n, invoices int) []line {
	all := make([]line, n)
	for i := range all {
		all[i] = line{ID: 1 + i, InvoiceID: ptr(1 + i%invoices)}
	}
	return all
}

// failOnStall ends db's statements well before the servers give up on a row lock.
func (w *world) failOnStall(db *gorm.DB) *gorm.DB {
	ctx, cancel := context.WithTimeout(db.Statement.Context, patience/4)
	w.Cleanup(cancel)
	return db.WithContext(ctx)
}

// statementLog is a GORM logger that keeps the statements, and the most parameters that one had.
type statementLog struct {
	logger.Interface
	mu             sync.Mutex
	statements     []string
	mostParameters int
}

func newStatementLog() *statementLog { return &statementLog{Interface: logger.Discard} }

func (l *statementLog) Trace(_ context.Context, _ time.Time, describe func() (string, int64), _ error) {
	statement, _ := describe()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.statements = append(l.statements, statement)
}

func (l *statementLog) ParamsFilter(_ context.Context, statement string, params ...any) (string, []any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.mostParameters = max(l.mostParameters, len(params))
	return statement, params
}

var writeStatement = regexp.MustCompile(`\b(INSERT|MERGE) INTO\b|^UPDATE |^DELETE `)

// takeWrites returns the statements that wrote, and starts again.
func (l *statementLog) takeWrites() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	writes := slices.DeleteFunc(l.statements, func(s string) bool { return !writeStatement.MatchString(s) })
	l.statements = nil
	return writes
}
