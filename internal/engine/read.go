package engine

import "gorm.io/gorm/clause"

// RowReader is the part of an engine that model locks use.
type RowReader interface {
	// Read says how to select rows for a purpose.
	Read(Purpose) Read
}

// SnapshotReader has transactions in which, by default, the first plain read decides what
// later ones see.
type SnapshotReader interface {
	Engine
	// CurrentRead is the clause that makes a query read past the snapshot.
	CurrentRead() clause.Locking
}

// UpsertFencer can keep an upsert off rows without locking the gaps between them.
type UpsertFencer interface {
	Engine
	// FenceUpsert rewrites an ON CONFLICT clause so that it fails with the Fenced fault on an
	// existing row for which held is not true.
	FenceUpsert(onConflict clause.Clause, key clause.Column, held clause.Expression) clause.Clause
}

// Purpose is why rows are read.
type Purpose uint8

// The purposes.
const (
	// Guess comes before the lock, and must not wait for its holder.
	Guess Purpose = iota
	// Verify reads the committed rows under the lock, with row locks only if the engine needs them.
	Verify
	// ForUpdate and ForShare lock the rows.
	ForUpdate
	ForShare
	// ForUpsert reads the rows that an upsert may meet.
	ForUpsert
)

// Read is what a SELECT carries after its table and at its end.
type Read struct{ Hint, Suffix string }

var (
	_ = []SnapshotReader{(*mysql)(nil)}
	_ = []UpsertFencer{(*postgres)(nil), (*mysql)(nil), sqlite{}}
)

func (*postgres) Read(p Purpose) Read {
	return Read{Suffix: [...]string{ForUpdate: " FOR NO KEY UPDATE", ForShare: " FOR SHARE", ForUpsert: " FOR NO KEY UPDATE"}[p]}
}

// Read checks an upsert with a plain read, which the fence makes good. Locking a missing row
// would lock its gap, and deadlock with the inserts of other keys.
func (*mysql) Read(p Purpose) Read {
	return Read{Suffix: [...]string{ForUpdate: " FOR UPDATE", ForShare: " LOCK IN SHARE MODE", ForUpsert: ""}[p]}
}

func (*mysql) CurrentRead() clause.Locking {
	return clause.Locking{Strength: clause.LockingStrengthShare}
}

func (sqlite) Read(Purpose) Read { return Read{} }

// Read uses UPDLOCK, which reads the current row, or at SNAPSHOT level fails if it has changed.
func (sqlServer) Read(p Purpose) Read {
	hints := [...]string{Guess: "READUNCOMMITTED", Verify: "UPDLOCK", ForUpdate: "UPDLOCK", ForShare: "REPEATABLEREAD", ForUpsert: "UPDLOCK, HOLDLOCK"}
	return Read{Hint: " WITH (" + hints[p] + ")"}
}
