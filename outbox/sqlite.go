package outbox

const sqliteOldest = "(SELECT o.seq FROM {table} o WHERE o.delivered_at = 0 AND o.msg_key = h.msg_key ORDER BY o.seq LIMIT 1)"

var sqlite = dialect{
	now: "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
	create: `CREATE TABLE IF NOT EXISTS {table} (
	seq          INTEGER PRIMARY KEY AUTOINCREMENT,
	id           BLOB NOT NULL UNIQUE,
	topic        TEXT NOT NULL,
	msg_key      BLOB NOT NULL,
	payload      BLOB NOT NULL,
	created_at   INTEGER NOT NULL,
	due_at       INTEGER,
	delivered_at INTEGER NOT NULL DEFAULT 0,
	lease        INTEGER,
	attempts     INTEGER NOT NULL DEFAULT 0,
	last_error   TEXT,
	not_before   INTEGER NOT NULL DEFAULT 0,
	headers      BLOB,
	UNIQUE (delivered_at, msg_key, seq),
	UNIQUE (not_before, delivered_at, msg_key, seq)
)`,
	upgrades: map[string][]string{
		delaysColumn: {
			"ALTER TABLE {table} ADD COLUMN not_before INTEGER NOT NULL DEFAULT 0",
			`CREATE UNIQUE INDEX {schema}"{name}_by_delay" ON "{name}" (not_before, delivered_at, msg_key, seq)`,
		},
		headersColumn: {"ALTER TABLE {table} ADD COLUMN headers BLOB"},
	},
	withDelays: plainWithDelays,
	noKey:      "x''",
	noBytes:    "NULL",
	insert:     insertInto + "VALUES %s",
	// Some drivers bind an empty []byte as NULL.
	row: "(?, ?, coalesce(?, x''), coalesce(?, x''), {shared})",
	heads: `WITH RECURSIVE head (msg_key, seq, due_at) AS (
	SELECT ?, NULL, NULL
	UNION ALL
	SELECT m.msg_key, m.seq, m.due_at FROM head JOIN {table} m ON m.seq = (
		SELECT seq FROM {table} WHERE {ready} AND msg_key > head.msg_key ORDER BY msg_key, seq LIMIT 1
	)
	LIMIT ? + 1
)
SELECT msg_key, seq, CASE WHEN due_at <= {now} AND seq = ` + sqliteOldest + ` THEN 1 ELSE 0 END FROM head h WHERE seq IS NOT NULL ORDER BY msg_key`,
	nextHeads:      nextHeadsBy(sqliteOldest),
	unkeyed:        "SELECT seq FROM {table} WHERE {ready} AND msg_key = x'' AND due_at <= {now} ORDER BY seq LIMIT ?",
	update:         "UPDATE {table} SET %s WHERE %s",
	updateUnlocked: "UPDATE {table} SET %s WHERE %s",
	remove:         plainRemove,
	limit:          " LIMIT ?",
}
