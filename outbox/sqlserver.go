package outbox

const (
	// readCommitted is there because READPAST is refused at the level that a pooled connection
	// may have kept. Every statement that it precedes has parameters, so it runs inside
	// sp_executesql, and the settings end with it.
	readCommitted = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET XACT_ABORT ON; "
	// readPast skips rows that a writer has yet to commit, with or without read-committed snapshot.
	readPast        = " WITH (READPAST, READCOMMITTEDLOCK)"
	readUncommitted = " WITH (READUNCOMMITTED, FORCESEEK)"
	older           = ", FORCESEEK) WHERE o.delivered_at = 0 AND o.msg_key = h.msg_key AND o.seq < h.seq)"
	// whenOlder gives 0 if an undelivered row comes before h. It looks without locks first. That misses
	// the row of a Cancel that may yet roll back, which is all that the second look can wait for.
	whenOlder = "WHEN EXISTS (SELECT 1 FROM {table} o WITH (READUNCOMMITTED" + older + " THEN 0 " +
		"WHEN EXISTS (SELECT 1 FROM {table} o WITH (READCOMMITTED" + older + " THEN 0"
)

var sqlServer = dialect{
	now: "DATEDIFF_BIG(millisecond, CAST('1970-01-01' AS datetime2), SYSUTCDATETIME())",
	// READPAST cannot skip a page lock.
	create: `IF OBJECT_ID(N'{table}', N'U') IS NULL CREATE TABLE {table} (
	seq          bigint IDENTITY(1, 1) NOT NULL,
	id           varbinary(128) NOT NULL,
	topic        nvarchar(255) NOT NULL,
	msg_key      varbinary(512) NOT NULL,
	payload      varbinary(max) NOT NULL,
	created_at   bigint NOT NULL,
	due_at       bigint NULL,
	delivered_at bigint NOT NULL DEFAULT 0,
	lease        bigint NULL,
	attempts     int NOT NULL DEFAULT 0,
	last_error   nvarchar(1000) NULL,
	not_before   bigint NOT NULL DEFAULT 0,
	headers      varbinary(max) NULL,
	PRIMARY KEY CLUSTERED (seq) WITH (ALLOW_PAGE_LOCKS = OFF),
	UNIQUE (id) WITH (ALLOW_PAGE_LOCKS = OFF),
	UNIQUE (delivered_at, msg_key, seq) WITH (ALLOW_PAGE_LOCKS = OFF),
	UNIQUE (not_before, delivered_at, msg_key, seq) WITH (ALLOW_PAGE_LOCKS = OFF)
)`,
	upgrades: map[string][]string{
		delaysColumn: {
			"ALTER TABLE {table} ADD not_before bigint NOT NULL DEFAULT 0",
			"CREATE UNIQUE INDEX by_delay ON {table} (not_before, delivered_at, msg_key, seq) WITH (ALLOW_PAGE_LOCKS = OFF)",
		},
		headersColumn: {"ALTER TABLE {table} ADD headers varbinary(max) NULL"},
	},
	withDelays: plainWithDelays,
	noKey:      "0x",
	noBytes:    "CAST(NULL AS varbinary(max))",
	// Only ORDER BY promises the order of identity values.
	insert:  "DECLARE @now bigint = {now}; " + insertInto + "SELECT id, topic, msg_key, payload, {shared} FROM (VALUES %s) v (n, id, topic, msg_key, payload) ORDER BY n",
	addedAt: "@now",
	row:     "({n}, ?, ?, ?, ?)",
	// READPAST may skip a key's true head: another relay has it locked, or its transaction
	// commits during the seek. So the last statement looks for an older row. By
	// then the supposed head has committed, so all that precedes it is in the index.
	heads: readCommitted + `SET NOCOUNT ON;
DECLARE @key varbinary(512) = ?, @left int = ?, @seq bigint;
DECLARE @head TABLE (msg_key varbinary(512) NOT NULL, seq bigint NOT NULL);
WHILE @left > 0
BEGIN
	SET @seq = NULL;
	SELECT TOP (1) @key = msg_key, @seq = seq FROM {table}` + readPast + `
	WHERE {ready} AND msg_key > @key ORDER BY msg_key, seq;
	IF @seq IS NULL BREAK;
	INSERT INTO @head VALUES (@key, @seq);
	SET @left = @left - 1;
END;
SELECT h.msg_key, h.seq, CASE
	` + whenOlder + `
	WHEN EXISTS (SELECT 1 FROM {table} m WITH (READUNCOMMITTED, FORCESEEK) WHERE m.seq = h.seq AND m.due_at <= {now}) THEN 1
	ELSE 0 END
FROM @head h ORDER BY h.msg_key`,
	nextHeads: func(seqs string) string {
		return readCommitted + `SET NOCOUNT ON;
DECLARE @head TABLE (msg_key varbinary(512) NOT NULL, seq bigint NULL);
INSERT INTO @head SELECT d.msg_key, (
	SELECT TOP (1) n.seq FROM {table} n` + readPast + ` WHERE n.delivered_at = 0 AND n.msg_key = d.msg_key ORDER BY n.msg_key, n.seq
) FROM {table} d` + readPast + ` WHERE d.seq ` + seqs + `;
SELECT h.seq FROM @head h WHERE h.seq IS NOT NULL AND CASE ` + whenOlder + " ELSE 1 END = 1"
	},
	unkeyed: readCommitted + "SELECT seq FROM {table}" + readPast +
		" WHERE {ready} AND msg_key <= 0x AND due_at <= {now} ORDER BY msg_key, seq OFFSET 0 ROWS FETCH NEXT ? ROWS ONLY",
	// A scan would wait for uncommitted messages.
	update:         readCommitted + "UPDATE m SET %s FROM {table} m WITH (ROWLOCK, FORCESEEK) WHERE %s",
	updateUnlocked: readCommitted + "UPDATE m SET %s FROM {table} m WITH (READPAST, UPDLOCK, ROWLOCK, FORCESEEK) WHERE %s",
	remove: func(seqs string) string {
		return readCommitted + "DELETE m FROM {table} m WITH (ROWLOCK, FORCESEEK) WHERE seq " + seqs
	},
	read:        readCommitted,
	committed:   readPast,
	uncommitted: readUncommitted,
	bySeq:       " WITH (FORCESEEK)",
	skipped:     []string{readUncommitted, " WITH (READCOMMITTED, FORCESEEK)"},
	// No relay changes id, so in its index only an uncommitted insert or delete has a lock.
	undelivered: "SELECT COUNT(*) FROM {table} u WITH (READUNCOMMITTED) WHERE u.delivered_at = 0" +
		" AND EXISTS (SELECT 1 FROM {table} c" + readPast + " WHERE c.id = u.id)",
	limit: " OFFSET 0 ROWS FETCH NEXT ? ROWS ONLY",
}
