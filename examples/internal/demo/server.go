package demo

import (
	"os"
	"os/exec"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// UseSessionLocks registers the plugin for an example that needs session locks, which SQLite has only
// with a lock table. The short heartbeat keeps the example from waiting long for a dead holder's lease.
func UseSessionLocks(db *gorm.DB) error {
	if db.Name() != "sqlite" {
		return db.Use(applock.New())
	}
	if err := db.Use(applock.New(applock.LockTable("applock_demo_locks"), applock.Heartbeat(500*time.Millisecond))); err != nil {
		return err
	}
	return applock.MigrateLocks(db)
}

// Start runs this program in a role, until it is killed or its standard input closes with this process.
func Start(dsn, role string) (kill func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self, "-dsn", dsn)
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role), os.Stderr
	if _, err := cmd.StdinPipe(); err != nil {
		return nil, err
	}
	return func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}, cmd.Start()
}
