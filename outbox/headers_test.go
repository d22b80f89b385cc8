package outbox_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

func withHeaders(db *gorm.DB, headers map[string]string) *gorm.DB {
	return db.WithContext(outbox.WithHeaders(db.Statement.Context, headers))
}

// deliveries is a handler that passes on each Delivery.
type deliveries chan outbox.Delivery

func newDeliveries() deliveries { return make(deliveries, 1000) }

func (c deliveries) deliver(ctx context.Context, _ outbox.Message) error {
	c <- outbox.DeliveryOf(ctx)
	return nil
}

func TestHeadersArriveAsWritten(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, got := open(t, d), newDeliveries()
		odd := map[string]string{"": "", "A": `"\<&>' ? $1 {table}`, "a": "🧾\u2028\n", "a ": " "}
		largest := map[string]string{"x": strings.Repeat("\x01", 16<<10-1)}
		// One key, so that they come in order: by a claim, by reading ahead, and after a delay.
		m := outbox.Message{Key: "k"}
		add(t, withHeaders(db, odd), m, m, m)
		add(t, db, m)
		add(t, withHeaders(db, map[string]string{}), m)
		add(t, withHeaders(db, largest), m)
		inner := map[string]string{"b": "inner"}
		nested := withHeaders(withHeaders(db, map[string]string{"a": "outer", "b": "outer"}), inner)
		inner["b"] = "changed later"
		require.NoError(t, addAfter(nested, time.Millisecond, m))
		require.NoError(t, db.Exec("UPDATE applock_outbox SET lease = 42 WHERE seq = 1").Error) // and by a takeover

		start(t, db, got.deliver)
		for _, want := range []map[string]string{odd, odd, odd, nil, nil, largest, {"a": "outer", "b": "inner"}} {
			delivery := receive(t, got)
			require.Equal(t, want, delivery.Headers)
			require.Equal(t, 1, delivery.Attempt)
			require.WithinDuration(t, time.Now(), delivery.Added, 2*patience)
		}
	})
	require.Zero(t, outbox.DeliveryOf(t.Context()))
}

func TestBadHeaders(t *testing.T) {
	db := open(t, testdb.New(t, testdb.SQLite))
	for cause, headers := range map[string]map[string]string{
		"headers have 16385 bytes":                 {"a": strings.Repeat("x", 8<<10), "b": strings.Repeat("x", 8<<10-1)},
		`header "a": its value is not valid UTF-8`: {"a": "\xff"},
		"its name contains NUL":                    {"\x00": ""},
	} {
		err := addAfter(withHeaders(db, headers), 0, outbox.Message{})
		require.ErrorIs(t, err, applock.ErrInvalid)
		require.ErrorContains(t, err, cause)
	}
	awaitBacklog(t, db, 0, 0)

	// A damaged row fails alone.
	add(t, db, outbox.Message{ID: "damaged"})
	require.NoError(t, db.Exec("UPDATE applock_outbox SET headers = '[1]'").Error)
	add(t, db, outbox.Message{ID: "sound"})
	in := newInbox()
	start(t, db, in.deliver, outbox.MaxAttempts(1))
	awaitBacklog(t, db, 0, 1)
	require.Equal(t, []string{"sound"}, in.ids(t, len(in)))
}

func TestStoredFormatOfHeaders(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := open(t, d)
		add(t, withHeaders(db, map[string]string{"b": "é", "a": "1"}), outbox.Message{})
		var stored []byte
		require.NoError(t, db.Raw("SELECT headers FROM applock_outbox").Row().Scan(&stored))
		require.Equal(t, `{"a":"1","b":"é"}`, string(stored))
	})
}

// The relay has prepared its statements for the old table, and must lose no header of the new one.
func TestStoredFormatGainsHeadersUnderARunningRelay(t *testing.T) {
	for release, missing := range map[string][]string{"v1": {"not_before", "headers"}, "v2": {"headers"}} {
		for _, byHand := range []bool{false, true} {
			t.Run(fmt.Sprint(release, " by hand ", byHand), func(t *testing.T) {
				testdb.Each(t, func(t *testing.T, d *testdb.Database) {
					createReleased(t, d, release)
					db, got, headers := d.Open(t), newDeliveries(), map[string]string{"tenant": "acme"}
					traced := withHeaders(db, headers)
					require.ErrorContains(t, addAfter(traced, 0, outbox.Message{}), "need the column that Migrate or UpgradeScript adds")
					start(t, d.Open(t, &gorm.Config{PrepareStmt: !byHand}), got.deliver, outbox.OnError(func(err error) { t.Error(err) }))
					deliverSome := func(db *gorm.DB, want map[string]string) {
						add(t, db, numbered("k", 1, 8)...)
						for range 8 {
							require.Equal(t, want, receive(t, got).Headers)
						}
						awaitBacklog(t, db, 0, 0)
					}
					deliverSome(db, nil)

					if byHand {
						for _, column := range missing {
							script, err := outbox.DefaultTable.UpgradeScript(db.Name(), column)
							require.NoError(t, err)
							runScript(t, db, script)
						}
					} else {
						require.NoError(t, outbox.Migrate(db))
					}
					deliverSome(traced, headers)
					require.NoError(t, addAfter(traced, time.Hour, outbox.Message{}))
				})
			})
		}
	}
	_, err := outbox.DefaultTable.UpgradeScript("postgres", "header")
	require.ErrorIs(t, err, applock.ErrInvalid)
}
