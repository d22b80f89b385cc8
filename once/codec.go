package once

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/gorm-applock/applock"
)

// Codec is the encoding of a result that encoding/json cannot restore, such as a protobuf message
// with a oneof. The zero Codec is JSON. Records that were stored as JSON are decoded as JSON with
// any Codec, so an operation can change from [Do] to [DoWith].
type Codec[T any] struct {
	// Encode returns the bytes to store, which may be empty.
	Encode func(result T) ([]byte, error)
	// Decode restores a result from those bytes.
	Decode func(stored []byte) (T, error)

	_ struct{}
}

// notJSON comes before a Codec's bytes in a record. No JSON starts with it, and it keeps an empty
// encoding apart from a record that has no result.
const notJSON = 0

func (c Codec[T]) validate() error {
	if (c.Encode == nil) != (c.Decode == nil) {
		return fmt.Errorf("%w: a Codec needs both Encode and Decode", applock.ErrInvalid)
	}
	return nil
}

func (c Codec[T]) encode(op Op, result T) (stored []byte, err error) {
	if c.Encode == nil {
		stored, err = json.Marshal(&result) // a pointer, so that a MarshalJSON on *T is used as its UnmarshalJSON is
	} else {
		stored, err = c.Encode(result)
		stored = append([]byte{notJSON}, stored...)
	}
	if err != nil {
		return nil, fmt.Errorf("once: encode the result of %s: %w", op.describe(), err)
	}
	return stored, nil
}

func (c Codec[T]) decode(op Op, stored []byte) (result T, err error) {
	switch {
	case stored[0] != notJSON:
		err = json.Unmarshal(stored, &result)
	case c.Decode == nil:
		err = errors.New("it was stored with a Codec; pass that to DoWith or PeekWith")
	default:
		// A copy, as the result may keep the bytes and they may have yet to be stored.
		result, err = c.Decode(append([]byte{}, stored[1:]...))
	}
	if err != nil {
		var zero T
		return zero, fmt.Errorf("once: decode the result of %s: %w", op.describe(), err)
	}
	return result, nil
}
