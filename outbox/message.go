package outbox

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
)

// Message is one side effect. Its text is valid UTF-8 without NUL.
type Message struct {
	// ID is the same on every delivery, for the receiver to de-duplicate on. Add stores a new
	// UUID if it is empty. One of your own is at most 128 bytes, and unique in the table.
	ID string
	// Topic says what the message is, in at most 255 bytes. The outbox does not interpret it.
	Topic string
	// Key orders messages, whatever their topics, if their writers shared an exclusive lock.
	// It is at most 512 bytes, compared byte for byte. An empty Key has no order.
	Key string
	// Payload is at most 1 MiB.
	Payload []byte
}

const (
	maxID      = 128
	maxTopic   = 255
	maxKey     = 512
	maxPayload = 1 << 20
)

// Add calls [Table.Add] on [DefaultTable].
func Add(tx *gorm.DB, msgs ...Message) error { return DefaultTable.Add(tx, msgs...) }

// Add stores msgs, in order, in the transaction tx, so they are delivered only if it commits.
// Outside a transaction it is [applock.ErrNoTransaction]. A bad message is
// [applock.ErrInvalid], and none is stored; after any other error, roll back.
func (t Table) Add(tx *gorm.DB, msgs ...Message) error {
	s, err := t.open(tx)
	if err != nil {
		return err
	}
	for i, m := range msgs {
		if err := m.check(); err != nil {
			return fmt.Errorf("%w: outbox message %d: %w", applock.ErrInvalid, i, err)
		}
	}
	if tx.DryRun {
		return nil
	}
	if !gormx.InTransaction(tx) {
		return fmt.Errorf("outbox: Add: %w", applock.ErrNoTransaction)
	}
	if len(msgs) > 0 {
		if err := gormx.RequireOpen(tx); err != nil {
			return fmt.Errorf("outbox: add to %s: %w", t, err)
		}
	}
	for len(msgs) > 0 {
		var rows []string
		var args []any
		// The bound on bytes keeps a statement within MySQL's max_allowed_packet.
		for size := 0; len(msgs) > 0 && len(rows) < batchSize && size < maxPayload/2; msgs = msgs[1:] {
			m := msgs[0]
			if m.ID == "" {
				m.ID = newID()
			}
			if m.Payload == nil {
				m.Payload = []byte{} // not NULL
			}
			size += len(m.Payload)
			rows = append(rows, strings.Replace(s.row, "{n}", strconv.Itoa(len(rows)), 1))
			args = append(args, []byte(m.ID), m.Topic, []byte(m.Key), m.Payload)
		}
		if _, err := s.exec(tx.Statement.Context, fmt.Sprintf(s.insert, strings.Join(rows, ", ")), args...); err != nil {
			return fmt.Errorf("outbox: add to %s: %w", t, err)
		}
	}
	return nil
}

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
