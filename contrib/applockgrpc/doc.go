// Package applockgrpc has gRPC server interceptors for unary calls: [Lock] runs a call under locks
// named by its request, and [Idempotent] runs it once for each key.
//
// The handler runs in a transaction, which it gets from [Tx]. It commits if the handler returns no
// error. An error, a panic, or a client that cancels rolls back. The two interceptors stack in
// either order, in one transaction. Put authentication outside both.
package applockgrpc
