package postgres

// SnapshotIsFixed is an SQL condition: the transaction's first statement decides what the later ones see.
const SnapshotIsFixed = pgSnapshotIsFixed

// State returns an error's SQLSTATE, or "".
func State(err error) string { return sqlState(err) }
