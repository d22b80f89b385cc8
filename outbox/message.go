package outbox

import (
	"cmp"
	"context"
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
	"github.com/gorm-applock/applock/internal/txn"
)

// Message describes one side effect. ID, Topic and Key must be valid UTF-8 without NUL.
type Message struct {
	// ID is the same on every delivery, for the receiver to de-duplicate on. Add stores a new
	// UUID if it is empty. One of your own is at most 128 bytes, and unique in the table.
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

// Add stores msgs in [DefaultTable] in the transaction tx, so they are delivered only if it
// commits. See [Table.Add].
func Add(tx *gorm.DB, msgs ...Message) error { return DefaultTable.Add(tx, msgs...) }

// Add stores msgs, in order, in the transaction tx, so they are delivered only if it commits.
// Outside a transaction it returns [applock.ErrNoTransaction]. If a message is invalid, it returns
// [applock.ErrInvalid] and stores none. After any other error, roll back.
//
// The commit wakes the table's relays in this process, if the plugin sees it as it does for
// [applock.AfterCommit].
func (t Table) Add(tx *gorm.DB, msgs ...Message) error { return t.AddAfter(tx, 0, msgs...) }

// AddAfter stores msgs as [Add] does, to be delivered after delay. Later messages of their keys
// wait for them. See [Table.AddAfter].
func AddAfter(tx *gorm.DB, delay time.Duration, msgs ...Message) error {
	return DefaultTable.AddAfter(tx, delay, msgs...)
}

// AddAfter stores msgs as [Table.Add] does, to be delivered no earlier than delay from now, by the
// database's clock. Later messages of their keys wait for them. A delay of zero or less means none.
// An older table needs [Table.Migrate] first.
func (t Table) AddAfter(tx *gorm.DB, delay time.Duration, msgs ...Message) error {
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
	if !gormx.InTransaction(s.db) {
		return fmt.Errorf("outbox: Add: %w", applock.ErrNoTransaction)
	}
	if len(msgs) == 0 {
		return nil
	}
	err = txn.RequireOpen(s.db)
	for err == nil && len(msgs) > 0 {
		// The bound on bytes keeps a statement within MySQL's max_allowed_packet.
		n := 0
		for size := 0; n < min(len(msgs), batchSize) && size < maxPayload/2; n++ {
			size += len(msgs[n].Payload)
		}
		err, msgs = s.add(tx.Statement.Context, delay, msgs[:n]), msgs[n:]
	}
	if err == nil && delay <= 0 {
		err = t.addressOn(s.db).wakeAfterCommit(tx)
	}
	switch {
	case err == nil:
		return nil
	case lacksDelays(err):
		return fmt.Errorf("outbox: add to %s: AddAfter needs the column that Migrate or UpgradeDDL adds: %w", t, err)
	default:
		return fmt.Errorf("outbox: add to %s: %w", t, err)
	}
}

// add stores msgs with one statement.
func (s *store) add(ctx context.Context, delay time.Duration, msgs []Message) error {
	timeColumns, times, timeArgs := "created_at, due_at", "{now}, {now}", []any(nil)
	if delay > 0 {
		ms := delay.Milliseconds() + 2 // both the delay and the clock were cut to a millisecond
		timeColumns, times, timeArgs = timeColumns+", not_before", "{now} + ?, {now} + ?, {now} + ?", []any{ms, ms, ms}
	}
	var args []any
	if strings.Contains(s.insert, "{times}") {
		args, timeArgs = timeArgs, nil
	}
	rows := make([]string, len(msgs))
	for i, m := range msgs {
		if m.ID == "" {
			m.ID = newID()
		}
		if m.Payload == nil {
			m.Payload = []byte{} // not NULL
		}
		rows[i] = strings.Replace(s.row, "{n}", strconv.Itoa(i), 1)
		args = append(append(args, []byte(m.ID), m.Topic, []byte(m.Key), m.Payload), timeArgs...)
	}
	_, err := s.Exec(ctx, strings.NewReplacer("{timeColumns}", timeColumns, "{times}", times).Replace(fmt.Sprintf(s.insert, strings.Join(rows, ", "))), args...)
	return err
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
