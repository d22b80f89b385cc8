package outbox

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"
)

// Message describes one side effect. ID, Topic and Key must be valid UTF-8 without NUL.
type Message struct {
	// ID is the same on every delivery, for the receiver to de-duplicate on. Add stores a new
	// UUID if it is empty. One of your own is at most 128 bytes, and unique in the table.
	// Derive it from the operation if a failover could make that run again.
	ID string
	// Topic says what the message is, in at most 255 bytes. The outbox does not interpret it.
	Topic string
	// Key orders messages: those with the same Key are delivered in order, whatever their topics,
	// if their writers held the same exclusive lock. It is at most 512 bytes, compared byte for
	// byte. An empty Key has no order.
	Key string
	// Payload is the content, of at most 1 MiB.
	Payload []byte
}

const (
	maxID      = 128
	maxTopic   = 255
	maxKey     = 512
	maxPayload = 1 << 20
)

func (m Message) check() error {
	if len(m.Payload) > maxPayload {
		return fmt.Errorf("its Payload has %d bytes, and the limit is %d", len(m.Payload), maxPayload)
	}
	return cmp.Or(checkText("ID", m.ID, maxID), checkText("Topic", m.Topic, maxTopic), checkText("Key", m.Key, maxKey))
}

// checkText refuses NUL because PostgreSQL's text has none, and SQL Server ignores trailing
// zeros when it compares bytes.
func checkText(field, text string, limit int) error {
	switch {
	case len(text) > limit:
		return fmt.Errorf("its %s has %d bytes, and the limit is %d", field, len(text), limit)
	case !utf8.ValidString(text):
		return fmt.Errorf("its %s is not valid UTF-8", field)
	case strings.Contains(text, "\x00"):
		return fmt.Errorf("its %s contains NUL", field)
	}
	return nil
}

// newID returns a version 7 UUID, whose leading time keeps inserts at one end of the index.
func newID() string {
	var b [16]byte
	binary.BigEndian.PutUint64(b[:], uint64(time.Now().UnixMilli())<<16)
	_, _ = rand.Read(b[6:]) // it never fails
	b[6] = b[6]&0x0f | 0x70
	b[8] = b[8]&0x3f | 0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}
