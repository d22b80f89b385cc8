package demo

import (
	"errors"
	"os"
	"os/exec"

	"gorm.io/gorm"
)

// OpenServer is Open for an example that needs session locks.
func OpenServer(dsn string) (*gorm.DB, error) {
	db, err := Open(dsn)
	if err == nil && db.Name() == "sqlite" {
		err = errors.New("SQLite has no session locks; pass a server, as in -dsn postgres://user:password@localhost/database")
	}
	return db, err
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
