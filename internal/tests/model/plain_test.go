package model_test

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
	"github.com/gorm-applock/applock/internal/tests/world"
)

// likePlainGORM runs a write on the seeded models without the plugin and then with it. Both must
// change the same rows, and the second must be granted the names.
func likePlainGORM(w *world.World, rows int, names string, write func(db *gorm.DB) *gorm.DB) {
	w.Helper()
	w.Seed()
	plain := write(w.Open(w))
	require.NoError(w, plain.Error, "plain GORM")
	require.EqualValues(w, rows, plain.RowsAffected, "plain GORM")
	want := w.Contents()

	w.Seed()
	db, events := recordedPool(w)
	wroteRows(w, rows, write(db))
	assert.Equal(w, want, w.Contents())
	assert.Subset(w, events.Granted(), strings.Fields(names))
}

// refusesOldSnapshots reports whether MariaDB fails a locking read of a row that is newer than the snapshot.
func refusesOldSnapshots(w *world.World) bool {
	var setting struct{ Value string }
	if w.MariaDB {
		require.NoError(w, w.DB.Raw("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'").Scan(&setting).Error)
	}
	return setting.Value == "ON"
}

func recordedPool(w *world.World, opts ...applock.Option) (*gorm.DB, *world.Recorder) {
	events := &world.Recorder{}
	return w.Pool(append(opts, applock.Observe(events))...), events
}

func wroteRows(w *world.World, want int, result *gorm.DB) bool {
	w.Helper()
	return assert.NoError(w, result.Error) && assert.EqualValues(w, want, result.RowsAffected)
}

// tableOfRows creates the table of a slice of records, and stores them without locks.
func tableOfRows(w *world.World, records any) {
	w.Helper()
	require.NoError(w, w.Rival.Migrator().CreateTable(records))
	require.NoError(w, w.Unlocked().CreateInBatches(records, 500).Error)
}

func countWhere(w *world.World, model any, condition string, args ...any) int {
	w.Helper()
	var n int64
	require.NoError(w, w.Rival.Model(model).Where(condition, args...).Count(&n).Error)
	return int(n)
}

func amountOfLine(w *world.World, id int) int {
	w.Helper()
	var stored world.Line
	require.NoError(w, w.Rival.Take(&stored, id).Error)
	return stored.Amount
}

// linesOfInvoices returns lines 1 to n, dealt out to invoices 1 to invoices.
func linesOfInvoices(n, invoices int) []world.Line {
	all := make([]world.Line, n)
	for i := range all {
		all[i] = world.Line{ID: 1 + i, InvoiceID: world.Ptr(1 + i%invoices)}
	}
	return all
}

// failOnStall ends db's statements well before the servers give up on a row lock.
func failOnStall(w *world.World, db *gorm.DB) *gorm.DB {
	ctx, cancel := context.WithTimeout(db.Statement.Context, world.Patience/4)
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
