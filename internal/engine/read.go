package engine

import "gorm.io/gorm/clause"

func (postgres) Read(p Purpose) Read {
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
