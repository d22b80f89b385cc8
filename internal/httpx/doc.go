// Package httpx is what applockhttp and oncehttp share: a handler that runs in a transaction with
// its response held back, and the answers for errors.
package httpx
