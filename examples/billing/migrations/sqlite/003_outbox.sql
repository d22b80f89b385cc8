CREATE TABLE IF NOT EXISTS "applock_demo_billing_outbox" (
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
);
