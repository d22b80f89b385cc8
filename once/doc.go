// Package once runs an operation at most once, and gives every duplicate the same result.
//
// A client that gets no reply sends its request again, and a lock alone would let it run twice.
// [Do] stores a record of the operation in the same transaction as your change, and looks for
// that record under the lock. Failures are not recorded.
//
// [Tick] runs a scheduled job once per tick, with the same table.
//
// Create the table with [Migrate], and remove old records with [Purge]. Package oncehttp
// applies all this to the Idempotency-Key header.
package once
