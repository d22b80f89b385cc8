package soak_test

import (
	"database/sql"
	"slices"
	"time"
)

// The test and its workers exchange lines of JSON over the workers' standard streams.

const workerVariable = "APPLOCK_SOAK_WORKER"

type workerSettings struct {
	Engine, DSN string
	Number      int
	Isolation   sql.IsolationLevel
	Connector   bool
	LockTable   bool
	// Replicated says that the worker may meet a server that takes no writes.
	Replicated bool
	// Patient workers meet no time limit, however slow the machine is.
	Patient bool

	// These switch a protection off, for the tests of the checker.
	Principal            string
	NoFence, NoSlotLimit bool
}

// seesOwnCommits says whether AfterCommit works in a transaction that the worker begins itself.
func (s workerSettings) seesOwnCommits() bool { return s.Connector || s.Engine == "mysql" }

// path is the way that a request gets its locks.
type path string

const (
	viaAppLocks   path = "WithAppLocks"
	viaRecordLock path = "WithRecordLock"
	viaModel      path = "Create"
	viaOnce       path = "once"
	viaFreeLocks  path = "WithFreeLocks"
	viaAcquire    path = "Acquire"
	viaRun        path = "Run"
	viaHTTP       path = "applockhttp"

	viaSessionLock path = "WithSessionLock"
	viaHandle      path = "LockSession"
	viaTry         path = "TryLockSession"
	viaLead        path = "Lead"
	viaHTTPSession path = "applockhttp+Session"

	viaTransactionSlot path = "WithAppLock+Slots"
	viaSessionSlot     path = "WithSessionLock+Slots"
)

var (
	transferPaths = []path{viaAppLocks, viaRecordLock, viaModel, viaOnce, viaFreeLocks, viaAcquire, viaRun, viaHTTP}
	sessionPaths  = []path{viaSessionLock, viaHandle, viaTry, viaLead, viaHTTPSession}
	slotPaths     = []path{viaTransactionSlot, viaSessionSlot}
	allPaths      = slices.Concat(transferPaths, sessionPaths, slotPaths)
)

func (p path) isTransfer() bool { return slices.Contains(transferPaths, p) }

// pausePoint is where a request stops, with its locks held, until it is resumed.
type pausePoint string

const (
	// beforeWrite is inside the transaction, after its reads and after Fence.
	beforeWrite pausePoint = "before write"
	// beforeFence is between two transactions under a session lock.
	beforeFence pausePoint = "before fence"
	// beforeMove is in a fenced transaction that stays open while the holder writes on another server.
	beforeMove pausePoint = "before move"
)

// request is a transfer or a hold, by its Path.
type request struct {
	ID          int64
	Path        path
	Pause       pausePoint    `json:",omitzero"`
	CancelAfter time.Duration `json:",omitzero"`
	Transfer    transfer      `json:",omitzero"`
	Hold        hold          `json:",omitzero"`
}

type transfer struct {
	From, To, Amount int64
	// Spare is the account that WithFreeLocks takes if one of the others is busy.
	Spare int64
	// Abort fails the transfer after all its writes.
	Abort bool `json:",omitzero"`
	// Message adds one to the outbox.
	Message bool `json:",omitzero"`
	// Probe asks for the tests of AfterCommit that cost further statements.
	Probe bool `json:",omitzero"`
}

// hold takes a session lock or a slot, and writes marks under it.
type hold struct {
	Name   string
	Shared bool `json:",omitzero"`
	// IgnoreLoss works on after the lock's context has ended, so that only Fence can stop it.
	IgnoreLoss bool `json:",omitzero"`
}

type verb string

const (
	ping      verb = "ping"
	begin     verb = "begin"
	resume    verb = "resume"
	cancel    verb = "cancel"
	cancelAll verb = "cancel all"
	retire    verb = "retire" // stop the background work
	settle    verb = "settle" // look for held locks and connections
	shed      verb = "shed"   // close idle connections, and look for goroutines
)

type command struct {
	Verb    verb
	Call    int64
	Request request `json:",omitzero"`
}

type outcome string

const (
	acknowledged  outcome = "acknowledged"
	busy          outcome = "busy"
	failed        outcome = "failed"
	commitUnknown outcome = "commit unknown"
	workerKilled  outcome = "worker killed"
)

// event is a notice, a pause at a Place, the end of a move, or the Outcome of a call.
type event struct {
	Notice    notice  `json:",omitzero"`
	Call      int64   `json:",omitzero"`
	Place     place   `json:",omitzero"`
	Moved     bool    `json:",omitzero"`
	StillHeld bool    `json:",omitzero"`
	Outcome   outcome `json:",omitzero"`
	Seen      seen    `json:",omitzero"`
	Term      int64   `json:",omitzero"`
	Replayed  bool    `json:",omitzero"`
	// Announces says that the transfer has called AfterCommit.
	Announces bool   `json:",omitzero"`
	Canceled  bool   `json:",omitzero"`
	TimedOut  bool   `json:",omitzero"`
	Error     string `json:",omitzero"`
}

// notice is what a worker says unasked.
type notice struct {
	// Delivered and AfterCommit are the ids of transfers.
	Delivered   int64 `json:",omitzero"`
	AfterCommit int64 `json:",omitzero"`
	LockLost    bool  `json:",omitzero"`
	// Violation is one that leaves no trace in the tables.
	Violation string `json:",omitzero"`
}
