package outbox_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

// No other test's commit wakes a relay of this table.
const wakeTable = outbox.Table("woken")

type order struct {
	ID int `gorm:"autoIncrement:false"`
}

func (*order) AfterCreate(tx *gorm.DB) error {
	return wakeTable.Add(tx, outbox.Message{ID: "hook", Key: "hook"})
}

func TestCommitWakesTheRelay(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		require.NoError(t, wakeTable.Migrate(db))
		require.NoError(t, db.Migrator().CreateTable(&order{}))
		adding := func(id string) func(*gorm.DB) error {
			return func(tx *gorm.DB) error { return wakeTable.Add(tx, outbox.Message{ID: id}) }
		}
		require.NoError(t, db.Transaction(adding("first poll")))
		relay := wakeTable.NewRelay(db, in.deliver, outbox.PollInterval(time.Hour))
		run(t, relay)
		require.Equal(t, "first poll", receive(t, in).ID)

		commits := map[string]func() error{
			"locked":       func() error { return applock.WithAppLock(db, "k", adding("locked")) },
			"another pool": func() error { return applock.WithAppLock(open(t, d), "k", adding("another pool")) },
			"hook":         func() error { return db.Create(&order{ID: 1}).Error },
			"by hand": func() error {
				defer relay.Wake()
				return d.Open(t).Transaction(adding("by hand"))
			},
		}
		if d.Engine == testdb.MySQL {
			commits["plain"] = func() error { return db.Transaction(adding("plain")) }
		}
		for id, commit := range commits {
			require.NoError(t, commit())
			require.Equal(t, id, receive(t, in).ID)
		}
	})
}

func TestWakeNeverBlocks(t *testing.T) {
	db, in := open(t, testdb.New(t, testdb.SQLite)), newInbox()
	add(t, db, outbox.Message{Key: "slow"})
	finish := make(chan struct{})
	relay := outbox.NewRelay(db, func(ctx context.Context, m outbox.Message) error {
		in <- m
		select {
		case <-finish:
		case <-ctx.Done():
		}
		return nil
	}, outbox.Concurrency(1), outbox.PollInterval(time.Hour))
	relay.Wake()
	relay.Wake()
	run(t, relay)
	receive(t, in)
	// The signal must last until a worker is free.
	add(t, db, outbox.Message{ID: "meanwhile"})
	relay.Wake()
	close(finish)
	require.Equal(t, "meanwhile", receive(t, in).ID)
}
