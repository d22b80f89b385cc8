package soak_test

import (
	"fmt"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// requireNoLeaks looks for locks and transactions while the workers' idle connections are
// still open, because closing them would free whatever they were left with.
func (c *cluster) requireNoLeaks() {
	// First while the background locks keep the shared connections open, for the same reason.
	require.NoError(c.t, eventually(func() error { return c.areFree(requestLockNames()) }))
	c.askAll(retire)
	c.askAll(settle)
	for _, db := range c.writers() {
		admin := c.open(db)
		require.NoError(c.t, eventually(func() error { return c.serverHoldsNothing(admin) }))
	}
	c.askAll(shed)
	require.NoError(c.t, eventually(func() error {
		for _, db := range c.writers() {
			if sessions := db.Sessions(c.t); len(sessions) > 0 {
				return fmt.Errorf("sessions left at the server: %v", sessions)
			}
		}
		return nil
	}))
}

func (c *cluster) askAll(v verb) {
	for i, n := range c.nodes {
		e := n.process.Load().call(v, request{}, func(event) {}).wait()
		require.Equal(c.t, acknowledged, e.Outcome, "worker %d: %s", i, e.Error)
	}
}

func (c *cluster) serverHoldsNothing(admin *gorm.DB) error {
	query := map[testdb.Engine]string{
		testdb.Postgres: `SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'
			AND pid <> pg_backend_pid() AND (state <> 'idle' OR pid IN (SELECT pid FROM pg_locks))`,
		testdb.MySQL: `SELECT id FROM information_schema.PROCESSLIST WHERE db = DATABASE() AND id <> CONNECTION_ID()
			AND (command <> 'Sleep' OR id IN (SELECT trx_mysql_thread_id FROM information_schema.INNODB_TRX))`,
	}[c.db.Engine]
	var busy []int64
	if err := admin.Raw(query).Scan(&busy).Error; err != nil {
		return err
	}
	if len(busy) > 0 {
		return fmt.Errorf("sessions left with a statement, transaction or lock: %v", busy)
	}
	return c.areFree(allLockNames())
}

func (c *cluster) areFree(names []string) error {
	return applock.WithAppLocks(c.admin, names, func(*gorm.DB) error { return nil }, applock.Timeout(0))
}

// requestLockNames are the names that requests can take.
func requestLockNames() []string {
	names := []string{semaphoreName}
	for slot := 2; slot <= slotCount; slot++ {
		names = append(names, fmt.Sprintf("%s:%%slot%d", semaphoreName, slot))
	}
	for shard := range shardCount {
		names = append(names, shardName(shard))
	}
	return append(withCompanions(names), accountLockNames()...)
}

func allLockNames() []string {
	names := []string{leaderName}
	for number := range workerCount {
		names = append(names, ownName(number))
	}
	return append(withCompanions(names), requestLockNames()...)
}

func withCompanions(names []string) (all []string) {
	for _, name := range names {
		all = append(all, name, name+":%fence")
	}
	return all
}

func (w *worker) holdsNothing() error {
	if n := w.pool.Stats().InUse; n > 0 {
		return fmt.Errorf("%d connections left in use", n)
	}
	locks, err := applock.Inspect(w.db, allLockNames()...)
	if len(locks) > 0 {
		return fmt.Errorf("holders or waiters left: %+v", locks)
	}
	return err
}

// shed closes the idle connections, whose drivers have goroutines, but not the pool.
func (w *worker) shed() error {
	w.pool.SetMaxIdleConns(0)
	return eventually(func() error {
		return goleak.Find(w.baseline, goleak.IgnoreTopFunction("database/sql.(*DB).connectionOpener"))
	})
}

// eventually polls for a state that sends no signal. It is slow because InnoDB refreshes
// its list of transactions only after 100 ms without a reader, and gives up before the
// test stops waiting for a worker.
func eventually(check func() error) error {
	err := check()
	for deadline := time.Now().Add(patience / 2); err != nil && time.Now().Before(deadline); err = check() {
		time.Sleep(150 * time.Millisecond)
	}
	return err
}
