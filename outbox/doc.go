// Package outbox lets side effects leave a transaction. [Add] stores messages in the
// transaction that makes the business change, and a [Relay] delivers them once it has
// committed. [AddAfter] does the same with a delay.
//
// Delivery is at least once, so the receiver must de-duplicate on [Message.ID]. Messages
// of one Key arrive in order when their writers shared an exclusive lock.
package outbox
