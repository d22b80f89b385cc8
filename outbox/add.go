package outbox

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/txn"
)

// Add stores msgs in [DefaultTable] in the transaction tx, so they are delivered only if it
// commits. See [Table.Add].
func Add(tx *gorm.DB, msgs ...Message) error { return DefaultTable.Add(tx, msgs...) }

// Add stores msgs, in order, in the transaction tx, so they are delivered only if it commits.
// Outside a transaction it returns [applock.ErrNoTransaction]. If a message is invalid, it returns
// [applock.ErrInvalid] and stores none. After any other error, roll back. Each message gets the
// headers of tx's context; see [WithHeaders].
//
// The commit wakes the table's relays in this process, if the plugin sees it as it does for
// [applock.AfterCommit].
//
// On MySQL and SQLite a failed statement can end a transaction unnoticed, so Add first asks the
// server whether tx is still open. That costs round trips: pass all your messages to one call.
func (t Table) Add(tx *gorm.DB, msgs ...Message) error { return t.AddAfter(tx, 0, msgs...) }

// AddAfter stores msgs as [Add] does, to be delivered after delay. Later messages of their keys
// wait for them. See [Table.AddAfter].
func AddAfter(tx *gorm.DB, delay time.Duration, msgs ...Message) error {
	return DefaultTable.AddAfter(tx, delay, msgs...)
}

// AddAfter stores msgs as [Table.Add] does, to be delivered no earlier than delay from now, by the
// database's clock. Later messages of their keys wait for them. A delay of zero or less means none.
// An older table needs [Table.Migrate] first.
func (t Table) AddAfter(tx *gorm.DB, delay time.Duration, msgs ...Message) (err error) {
	s, err := t.open(tx)
	if err != nil {
		return err
	}
	for i, m := range msgs {
		if err := m.check(); err != nil {
			return fmt.Errorf("%w: outbox message %d: %w", applock.ErrInvalid, i, err)
		}
	}
	ctx := tx.Statement.Context
	headers := headersOf(ctx)
	if err := checkHeaders(headers); err != nil {
		return fmt.Errorf("%w: outbox %w", applock.ErrInvalid, err)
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
	if hook := hooksOf(tx).Add; hook != nil {
		more, done := hook(ctx, t, msgs)
		if done != nil {
			defer func() { done(err) }()
		}
		headers = merge(more, headers)
	}
	err = s.add(delay, encodeHeaders(headers), msgs)
	if err == nil && delay <= 0 {
		err = t.addressOn(s.db).wakeAfterCommit(tx)
	}
	switch {
	case err == nil:
		return nil
	case delay > 0 && lacks(err, delaysColumn):
		return fmt.Errorf("outbox: add to %s: AddAfter needs the column that Migrate or UpgradeDDL adds: %w", t, err)
	case len(headers) > 0 && lacks(err, headersColumn):
		return fmt.Errorf("outbox: add to %s: headers and tracing need the column that Migrate or UpgradeScript adds: %w", t, err)
	default:
		return fmt.Errorf("outbox: add to %s: %w", t, err)
	}
}

// add stores msgs in batches.
func (s *store) add(delay time.Duration, headers []byte, msgs []Message) error {
	err := txn.RequireOpen(s.db)
	for err == nil && len(msgs) > 0 {
		// The bound on bytes keeps a statement within MySQL's max_allowed_packet.
		n := 0
		for size := 0; n < min(len(msgs), batchSize) && size < maxPayload/2; n++ {
			size += len(msgs[n].Payload) + len(headers)
		}
		err, msgs = s.addBatch(delay, headers, msgs[:n]), msgs[n:]
	}
	return err
}

// addBatch stores msgs with one statement, which names only the columns that it needs.
func (s *store) addBatch(delay time.Duration, headers []byte, msgs []Message) error {
	sharedColumns, shared, sharedArgs := "created_at, due_at", "{now}, {now}", []any(nil)
	if delay > 0 {
		ms := atLeast(delay)
		sharedColumns, shared, sharedArgs = sharedColumns+", "+delaysColumn, "{now} + ?, {now} + ?, {now} + ?", []any{ms, ms, ms}
	}
	if headers != nil {
		sharedColumns, shared, sharedArgs = sharedColumns+", "+headersColumn, shared+", ?", append(sharedArgs, headers)
	}
	shared = strings.ReplaceAll(shared, "{now}", cmp.Or(s.addedAt, s.now))
	var args []any
	if strings.Contains(s.insert, "{shared}") {
		args, sharedArgs = sharedArgs, nil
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
		args = append(append(args, []byte(m.ID), m.Topic, []byte(m.Key), m.Payload), sharedArgs...)
	}
	fill := strings.NewReplacer("{sharedColumns}", sharedColumns, "{shared}", shared)
	_, err := s.Exec(s.db.Statement.Context, fill.Replace(fmt.Sprintf(s.insert, strings.Join(rows, ", "))), args...)
	return err
}
