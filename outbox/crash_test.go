package outbox_test

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

// runChild is a worker or a relay that prints a line for each message until it is killed.
func runChild(role string) error {
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1) // the test has gone
	}()
	dialector := testdb.Dialector(testdb.Engine(os.Getenv("OUTBOX_TEST_ENGINE")), os.Getenv("OUTBOX_TEST_DSN"))
	db, err := gorm.Open(dialector, &gorm.Config{Logger: logger.Discard})
	if err != nil {
		return err
	}
	if role == "poisoned" {
		return runPoisoned(db)
	}
	if role == "relay" {
		return outbox.NewRelay(db, func(_ context.Context, m outbox.Message) error {
			_, err := fmt.Println(m.ID)
			return err
		}, outbox.Lease(500*time.Millisecond), outbox.PollInterval(10*time.Millisecond)).Run(context.Background())
	}
	if err := db.Use(applock.New(applock.Timeout(patience))); err != nil {
		return err
	}
	for n := 0; ; n++ {
		id, key := rand.Text(), strconv.Itoa(n%5)
		err := applock.WithAppLock(db, key, func(tx *gorm.DB) error {
			if err := outbox.Add(tx, outbox.Message{ID: id, Key: key}); err != nil {
				return err
			}
			fmt.Println(id)
			if n%4 == 3 {
				return errDeclined
			}
			return tx.Exec("INSERT INTO effects (id) VALUES (?)", id).Error
		})
		if err != nil && !errors.Is(err, errDeclined) {
			return err
		}
	}
}

// killAfter runs a child until it has printed n lines, and returns all that it printed.
func killAfter(t *testing.T, d *testdb.Database, role string, n int) (lines []string) {
	ctx, kill := context.WithTimeout(t.Context(), patience)
	defer kill()
	child := exec.CommandContext(ctx, os.Args[0])
	child.Env = append(os.Environ(), "OUTBOX_TEST_ROLE="+role, "OUTBOX_TEST_ENGINE="+string(d.Engine), "OUTBOX_TEST_DSN="+d.DSN)
	child.Stderr = os.Stderr
	_, inErr := child.StdinPipe()
	out, outErr := child.StdoutPipe()
	if !assert.NoError(t, errors.Join(inErr, outErr, child.Start())) {
		return nil
	}
	for scanner := bufio.NewScanner(out); scanner.Scan(); {
		if lines = append(lines, scanner.Text()); len(lines) == n {
			_ = child.Process.Kill()
		}
	}
	_ = child.Wait()
	assert.GreaterOrEqual(t, len(lines), n, "the %s ended early", role)
	return lines
}

func TestKilledWorkersAndRelays(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		require.NoError(t, db.Exec("CREATE TABLE effects (id varchar(40) PRIMARY KEY)").Error)
		var tried, sent, committed []string
		var workers sync.WaitGroup
		workers.Go(func() {
			for range 6 {
				tried = append(tried, killAfter(t, d, "worker", 20+mathrand.N(10))...)
			}
		})
		for range 4 {
			sent = append(sent, killAfter(t, d, "relay", 1+mathrand.N(5))...)
		}
		workers.Wait()
		// A killed worker's last COMMIT may still be under way, until its lock is free.
		require.NoError(t, applock.WithAppLocks(db, []string{"0", "1", "2", "3", "4"}, func(tx *gorm.DB) error {
			return tx.Table("effects").Pluck("id", &committed).Error
		}))

		stop := start(t, db, in.deliver)
		awaitBacklog(t, db, 0, 0)
		stop()
		sent = append(sent, in.ids(t, len(in))...)
		slices.Sort(sent)
		require.ElementsMatch(t, committed, slices.Compact(sent))
		require.NotEmpty(t, committed)
		require.Less(t, len(committed), len(tried))
	})
}

func TestRunOutlastsADatabaseRestart(t *testing.T) {
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL} {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			d := testdb.NewPrivate(t, e)
			db, in, restarted, failed := open(t, d), newInbox(), make(chan struct{}), make(chan error, 1000)
			add(t, db, outbox.Message{ID: "in flight", Key: "k"})
			start(t, db, func(ctx context.Context, m outbox.Message) error {
				in <- m
				select {
				case <-restarted:
				case <-ctx.Done():
				}
				return nil
			}, outbox.OnError(func(err error) { failed <- err }))
			receive(t, in)
			d.Restart(t)
			require.ErrorContains(t, receive(t, failed), "poll")
			close(restarted)

			add(t, d.Open(t), outbox.Message{ID: "after", Key: "k"})
			// A throwaway server does not flush its log, so the first may come again.
			for receive(t, in).ID != "after" {
				continue
			}
			awaitBacklog(t, db, 0, 0)
		})
	}
}

func TestOutcomeSurvivesALostConnection(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, in := open(t, d), newInbox()
		add(t, db, numbered("k", 1, 3)...)
		proxied, proxy := d.Proxied(t)
		start(t, proxied.Open(t), func(ctx context.Context, m outbox.Message) error {
			proxy.Cut()
			return in.deliver(ctx, m)
		}, outbox.Lease(time.Hour), outbox.PollInterval(time.Hour))
		awaitBacklog(t, db, 0, 0)
		require.Len(t, in, 3)
	}, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}
