package applock

import (
	"fmt"

	"github.com/gorm-applock/applock/internal/lock"
)

// Mode says who else may hold a name at the same time. Pass it to a call as an [Option]. A database
// that lacks a mode takes a stronger one.
type Mode uint8

const (
	// Exclusive allows no other holder. It is the default.
	Exclusive = Mode(lock.Exclusive)
	// Shared is for readers. It allows other holders in Shared, Update and IntentShared mode.
	Shared = Mode(lock.Shared)
	// Update is for a reader that may upgrade. It allows other holders in Shared and IntentShared
	// mode.
	Update = Mode(lock.Update)
	// IntentShared allows other holders in every mode but Exclusive.
	IntentShared = Mode(lock.IntentShared)
	// IntentExclusive allows other holders in IntentShared and IntentExclusive mode.
	IntentExclusive = Mode(lock.IntentExclusive)

	// SharedIntentExclusive is what SQL Server reports for a name held in both Shared and
	// IntentExclusive mode. It cannot be requested.
	SharedIntentExclusive = Mode(lock.SharedIntentExclusive)
	// UpdateIntentExclusive is what SQL Server reports for a name held in both Update and
	// IntentExclusive mode. It cannot be requested.
	UpdateIntentExclusive = Mode(lock.UpdateIntentExclusive)
	// NoLock is what [Held] returns for a name that is not held.
	NoLock = Mode(lock.NoLock)
)

// String returns SQL Server's name for the mode.
func (m Mode) String() string { return lock.Mode(m).String() }

func (m Mode) apply(c *config) error {
	c.mode, c.hasMode = m, true
	return m.requestable()
}

func (m Mode) requestable() error {
	if lock.Mode(m) >= lock.Requestable {
		return fmt.Errorf("%w: mode %s cannot be requested", ErrInvalid, m)
	}
	return nil
}
