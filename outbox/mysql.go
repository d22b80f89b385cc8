package outbox

import "strings"

const mysqlOldest = "(SELECT o.seq FROM {table} o FORCE INDEX (by_key) WHERE o.delivered_at = 0 AND o.msg_key = h.msg_key ORDER BY o.delivered_at, o.msg_key, o.seq LIMIT 1)"

// mysqlLockTimeout starts the text of the error that noWait gives.
const mysqlLockTimeout = "Error 1205"

// InnoDB locks every row that a write reads, so writes are held to the primary key: a scan,
// which the optimizer prefers on a small table, would wait for uncommitted messages.
var mysql = dialect{
	now: "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
	create: `CREATE TABLE IF NOT EXISTS {table} (
	seq          bigint NOT NULL AUTO_INCREMENT PRIMARY KEY,
	id           varbinary(128) NOT NULL UNIQUE,
	topic        varchar(255) NOT NULL,
	msg_key      varbinary(512) NOT NULL,
	payload      mediumblob NOT NULL,
	created_at   bigint NOT NULL,
	due_at       bigint,
	delivered_at bigint NOT NULL DEFAULT 0,
	lease        bigint,
	attempts     int NOT NULL DEFAULT 0,
	last_error   varchar(1000),
	not_before   bigint NOT NULL DEFAULT 0,
	headers      mediumblob,
	KEY by_key (delivered_at, msg_key, seq),
	KEY by_delay (not_before, delivered_at, msg_key, seq)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin`,
	upgrades: map[string][]string{
		delaysColumn:  {"ALTER TABLE {table} ADD COLUMN not_before bigint NOT NULL DEFAULT 0, ADD KEY by_delay (not_before, delivered_at, msg_key, seq)"},
		headersColumn: {"ALTER TABLE {table} ADD COLUMN headers mediumblob"},
	},
	withDelays: plainWithDelays,
	noKey:      "''",
	noBytes:    "NULL",
	insert:     insertInto + "VALUES %s",
	row:        plainRow,
	// MySQL skips through an index only when its statistics say so, and one long backlog among
	// many keys fools them. So read a bounded window; the next starts after its last key.
	windowed: true,
	heads: `SELECT h.msg_key, h.seq, CASE WHEN m.due_at <= {now} AND h.seq = ` + mysqlOldest + ` THEN 1 ELSE 0 END
FROM (
	SELECT msg_key, MIN(seq) AS seq FROM (
		SELECT msg_key, seq FROM {table} FORCE INDEX ({index}) WHERE {ready} AND msg_key > ?{except} ORDER BY msg_key, seq LIMIT ?
	) part GROUP BY msg_key ORDER BY msg_key LIMIT ?
) h STRAIGHT_JOIN {table} m FORCE INDEX (PRIMARY) ON m.seq = h.seq
ORDER BY h.msg_key`,
	nextHeads: nextHeadsBy(mysqlOldest),
	unkeyed:   "SELECT seq FROM {table} FORCE INDEX ({index}) WHERE {ready} AND msg_key = '' AND due_at <= {now} ORDER BY seq LIMIT ?",
	update:    "UPDATE {table} FORCE INDEX (PRIMARY) SET %s WHERE %s",
	// Only a SELECT can skip, from MariaDB 10.6 and MySQL 8.0; an older server waits. DISTINCT keeps
	// it from being merged into the UPDATE.
	updateUnlocked: `UPDATE (
	SELECT DISTINCT seq AS n FROM {table} FORCE INDEX (PRIMARY) WHERE %[2]s FOR UPDATE /*M!100600 SKIP LOCKED */ /*!80001 SKIP LOCKED */
) unlocked STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) ON seq = n SET %[1]s`,
	conditionFirst: true,
	noWait:         "/*M!100600 SET STATEMENT innodb_lock_wait_timeout = 0 FOR */ ",
	knowsNoWait:    "SELECT /*M!100600 1 + */ 0",
	// A plain DELETE takes no index hint, and MariaDB ignores one on a list, so join the list.
	remove: func(seqs string) string {
		rows := strings.NewReplacer("IN (?", "(SELECT ? AS n", ", ?", " UNION SELECT ?").Replace(seqs)
		return "DELETE {table} FROM " + rows + " listed STRAIGHT_JOIN {table} FORCE INDEX (PRIMARY) WHERE seq = n"
	},
	byKey: " FORCE INDEX (by_key)",
	limit: " LIMIT ?",
}
