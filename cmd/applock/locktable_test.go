//go:build unix

package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

var inTable = []string{"-lock-table", "locks"}

// onEachLockTable creates the tables with the SQL of ddl.
func onEachLockTable(t *testing.T, test func(operator), engines ...testdb.Engine) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		o := operator{t, d}
		o.createTables(inTable...)
		test(o)
	}, engines...)
}

func (o operator) withTable(args ...string) result { return o.applock(slices.Concat(inTable, args)...) }

func TestLeasesAreTakenListedAndRevoked(t *testing.T) {
	onEachLockTable(t, func(o operator) {
		application := o.Open(o)
		require.NoError(o, application.Use(applock.New(applock.LockTable("locks"), applock.Heartbeat(patience))))
		other, err := applock.LockSession(application, "other")
		require.NoError(o, err)
		assert.Equal(o, exitBusy, o.withTable("run", "-timeout", "0", "other", "--", "true").code)

		j := o.start(stubborn, inTable...)
		assert.ErrorIs(o, applock.WithAppLock(application, "job", nothing, applock.Timeout(0)), applock.ErrTimeout)
		assert.Regexp(o, `\njob +holds +Exclusive +\S+ +- +- +\S+ +applock`, o.withTable("ls").stdout)
		assert.Len(o, o.list(inTable...), 2)
		assert.Contains(o, o.withTable("kill", "-yes", "free").stderr, "as a lease")

		r := o.withTable("kill", "-yes", "job")
		assert.Zero(o, r.code, r.stderr)
		assert.Contains(o, r.stdout, "Revoked")
		assert.NotContains(o, r.stdout, "other")
		code, output := j.end()
		assert.Equal(o, exitLost, code)
		assert.Empty(o, output)
		assert.NoError(o, other.Release())
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

func TestOncePerWithALockTable(t *testing.T) {
	onEachLockTable(t, func(o operator) {
		assert.Equal(o, result{code: 3}, o.oncePerCentury("exit 3", inTable...))
		assert.Equal(o, result{stdout: "ran\n"}, o.oncePerCentury("echo ran", inTable...))
		assert.Equal(o, result{}, o.oncePerCentury("echo ran", inTable...))

		missing := o.applock("run", "-lock-table", "absent", "job", "--", "echo", "ran")
		assert.Equal(o, []any{exitRunFailure, ""}, []any{missing.code, missing.stdout})
		assert.Contains(o, missing.stderr, "absent")
	}, testdb.SQLite, testdb.Postgres, testdb.MySQL)
}

func TestKeepServerLocksExcludesBothKinds(t *testing.T) {
	onEachLockTable(t, func(o operator) {
		j := o.start("echo; cat", "-keep-server-locks", "-lock-table=locks")
		assert.ErrorIs(o, o.try("job"), applock.ErrTimeout)
		assert.Equal(o, exitBusy, o.withTable("run", "-timeout", "0", "job", "--", "true").code)
		o.letAge()
		r := o.withTable("kill", "-keep-server-locks", "-yes", "job")
		assert.Regexp(o, "(?s)Sessions to end: 1.*Revoked", r.stdout, r.stderr)
		code, _ := j.end()
		assert.Equal(o, exitLost, code)
	}, testdb.Postgres, testdb.MySQL)
}

func TestSQLiteFileInEachSpelling(t *testing.T) {
	onEachLockTable(t, func(o operator) {
		path, _, _ := strings.Cut(o.DSN, "?")
		for _, dsn := range []string{path, "sqlite:" + path, "sqlite3://" + path, "file:" + path + "?_busy_timeout=5000", "file://" + path} {
			assert.Equal(o, result{stdout: "[]\n"}, o.applock("dead", "-json", "-dsn", dsn), dsn)
		}
		assert.Contains(o, o.applock("ls").stderr, "-lock-table")
		assert.Equal(o, exitUsage, o.withTable("ls", "-dsn", path+".db").code)
		assert.NoFileExists(o, path+".db")
	}, testdb.SQLite)
}
