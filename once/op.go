package once

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"

	"github.com/gorm-applock/applock"
)

// ErrConflict means that the operation's ID was already used with another Request.
var ErrConflict = errors.New("once: the ID was already used for another request")

// conflict is ErrConflict with the record that is in the way.
type conflict struct {
	op                  string
	requestHash, result []byte
}

func (c *conflict) Error() string { return ErrConflict.Error() + ": " + c.op }

func (c *conflict) Unwrap() error { return ErrConflict }

// Record lets package oncehttp recognise a retry whose bytes differ.
func (c *conflict) Record() (requestHash, result []byte) { return c.requestHash, c.result }

const maxIDBytes = 4096

// Op identifies an operation. Two calls with the same Resource and ID are duplicates.
type Op struct {
	// Resource is the name that is locked, in Exclusive mode. An [applock.Principal] separates only
	// locks and not records, so put the tenant here.
	Resource string
	// ID identifies the operation within Resource. It is 1 to 4,096 bytes, compared byte for byte
	// whatever the database's collation.
	ID string
	// Request is the operation's input, and is optional. The same ID with a different Request is
	// [ErrConflict]. Only its hash is stored, and nil equals empty.
	Request []byte
}

func (op Op) validate() error {
	switch {
	case op.Resource == "" || strings.Contains(op.Resource, "\x00"):
		return fmt.Errorf("%w: Op.Resource is empty or contains NUL", applock.ErrInvalid)
	case op.ID == "":
		return fmt.Errorf("%w: Op.ID is empty", applock.ErrInvalid)
	case len(op.ID) > maxIDBytes:
		return fmt.Errorf("%w: Op.ID has %d bytes and the limit is %d", applock.ErrInvalid, len(op.ID), maxIDBytes)
	}
	return nil
}

// key is the record's primary key. The format never changes.
func (op Op) key() []byte { return digest([]byte(op.Resource + "\x00" + op.ID)) }

// readableID is ID as every engine's text type accepts it. Nothing compares it.
func (op Op) readableID() string {
	return strings.ToValidUTF8(strings.ReplaceAll(op.ID, "\x00", "\uFFFD"), "\uFFFD")
}

func (op Op) describe() string { return fmt.Sprintf("operation %.200q on %.200q", op.ID, op.Resource) }

func digest(data []byte) []byte {
	sum := sha256.Sum256(data)
	return sum[:]
}
