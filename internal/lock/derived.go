package lock

import (
	"crypto/rand"
	"strconv"
	"strings"
)

// The formats of these names never change. They may be longer than MaxNameBytes: every engine
// hashes a long name.
const (
	slotSuffix      = ":%slot"
	companionSuffix = ":%fence"
)

// Slot returns slot n, counted from 1, of the semaphore k.
func (k Key) Slot(n int) Key {
	if n > 1 {
		k.Name += slotSuffix + strconv.Itoa(n)
	}
	return k
}

// Semaphore returns the semaphore of which k is a slot. Every name is its own slot 1.
func (k Key) Semaphore() Key {
	if name, isSlot := strings.CutSuffix(strings.TrimRight(k.Name, "0123456789"), slotSuffix); isSlot {
		k.Name = name
	}
	return k
}

// Companion returns the name that fenced transactions hold, and that the next holder of the
// session lock k waits for.
func (k Key) Companion() Key {
	k.Name += companionSuffix
	return k
}

// IsCompanion reports whether k is the companion of some name.
func (k Key) IsCompanion() bool { return strings.HasSuffix(k.Name, companionSuffix) }

// NewWitness returns a name that nobody else uses. Whoever finds it held is on the same server, and
// in the same database, as its holder.
func NewWitness(principal string) Key {
	return Key{Name: witnessPrefix + rand.Text(), Principal: principal}.Companion()
}

const witnessPrefix = "applock:witness:"

// IsWitness reports whether k is from NewWitness.
func (k Key) IsWitness() bool { return strings.HasPrefix(k.Name, witnessPrefix) }
