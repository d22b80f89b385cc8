// Package outbox runs side effects, such as a charge or a mail, only if a transaction commits.
// [Add] stores messages in the transaction, and a [Relay] delivers them after the commit.
// [AddAfter] does the same with a delay, and [Cancel] takes a message back.
// Create the table with [Migrate].
//
// Delivery is at least once, so the receiver must de-duplicate on [Message.ID]. Messages
// of one Key arrive in order when their writers shared an exclusive lock.
package outbox
