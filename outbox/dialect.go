package outbox

// columns are the stored format. A row is in one of three states:
//
//	pending    delivered_at = 0, due_at is when it may next be claimed
//	dead       delivered_at = 0, due_at is NULL
//	delivered  delivered_at > 0, due_at is NULL
//
// The index on (delivered_at, msg_key, seq) keeps delivered rows out of a poll's way, and
// puts each key's oldest undelivered message, its head, first.
//
// A delayed message is pending, with due_at and created_at at the end of its delay, which is all
// that a relay needs to keep its time and its order. It also has that time in not_before until a
// relay sets that to 0. The index on (not_before, delivered_at, msg_key, seq) keeps it out of a
// poll's way until then. A table may lack that column and index, and the column headers.
const columns = "seq, id, topic, msg_key, payload, created_at, due_at, delivered_at, lease, attempts, last_error"

// dialect is one engine's SQL. It has the placeholders of sqltable, and {now} for the clock.
type dialect struct {
	// now is the server's clock in Unix milliseconds.
	now    string
	create string
	// upgrades has the DDL that adds each of laterColumns.
	upgrades map[string][]string
	// withDelays is withoutDelays for a table that has not_before.
	withDelays []string
	// noKey is the empty msg_key, and noBytes is a NULL of the type of headers.
	noKey, noBytes string
	// longList, if set, stands for a long list of numbers, which it takes as the text {1,2,3}.
	longList string

	// insert takes copies of row, joined by commas. In row, {n} is its position. One of the two has
	// {shared}, the values that all rows have.
	insert, row string
	// addedAt, if set, stands for {now} in {shared}, where two readings must not differ.
	addedAt string

	// heads takes a key and a limit. For that many of the {ready} keys after it, in order, it selects
	// the key, its head's seq, and 1 if the head is due. It does not read through a long backlog.
	heads string
	// windowed is set if heads cannot jump from one key to the next. It then takes, before its
	// limit, the keys of {except} and the most index entries to read.
	windowed bool
	// A list of seq is the text of store.among.
	//
	// nextHeads selects, for the key of each of a list of seq, its oldest undelivered seq or 0.
	nextHeads func(seqs string) string
	// unkeyed takes a limit, and selects the seq of due messages that have no key.
	unkeyed string
	// update takes assignments and a condition that lists seq. It must touch no other row,
	// which a writer may have yet to commit.
	update string
	// updateUnlocked is update for a relay, and skips rows that are locked. conditionFirst is set
	// if its condition comes before its assignments.
	updateUnlocked string
	conditionFirst bool
	// noWait, if set, comes before update so that it fails at a locked row, which is quicker than
	// updateUnlocked while there is none. knowsNoWait selects whether the server has that.
	noWait, knowsNoWait string
	// remove deletes a list of seq with the same care. " AND ..." can follow it.
	remove func(seqs string) string

	// read comes before a SELECT, and committed after its table, so that it waits for no writer.
	read, committed string
	// uncommitted comes after the table in a SELECT that lists seq, and must neither skip nor wait.
	uncommitted string
	// bySeq comes after the table in a SELECT that lists seq and must skip none of them.
	bySeq string
	// byKey comes after the table in a SELECT of one key's messages.
	byKey string
	// skipped is set if committed can skip rows. Between them, these hints read all such rows.
	skipped []string
	// undelivered is set if committed can skip a row that a relay is changing. It counts the
	// committed rows that are not delivered, with those.
	undelivered string
	// limit comes after ORDER BY, and takes a count.
	limit string
}

var dialects = map[string]*dialect{"sqlserver": &sqlServer, "postgres": &postgres, "mysql": &mysql, "sqlite": &sqlite}

const (
	insertInto = "INSERT INTO {table} (id, topic, msg_key, payload, {sharedColumns}) "
	plainRow   = "(?, ?, ?, ?, {shared})"
	claimable  = "lease IS NULL AND due_at <= {now}"
)

// withoutDelays spells the condition for the rows that a lap reads, the start of their order, and their index.
var withoutDelays = []string{"{ready}", "delivered_at = 0", "{order}", "", "{index}", "by_key"}

var plainWithDelays = []string{"{ready}", "not_before = 0 AND delivered_at = 0", "{order}", "", "{index}", "by_delay"}

// nextHeadsBy makes nextHeads from a subquery for the oldest undelivered seq of h.msg_key.
func nextHeadsBy(oldest string) func(seqs string) string {
	return func(seqs string) string {
		return "SELECT COALESCE(" + oldest + ", 0) FROM {table} h WHERE h.seq " + seqs
	}
}

func plainRemove(seqs string) string { return "DELETE FROM {table} WHERE seq " + seqs }
