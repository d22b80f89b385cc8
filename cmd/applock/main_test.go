package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// patience is how long a test waits for what must happen.
const patience = time.Minute

// binary is the program under test. Unless an installed one is named, the tests build it.
var binary = os.Getenv("APPLOCK_TEST_BINARY")

func TestMain(m *testing.M) {
	if binary != "" {
		os.Exit(testdb.Main(m))
	}
	dir, err := os.MkdirTemp("", "applock")
	if err != nil {
		panic(err)
	}
	binary = filepath.Join(dir, "applock.exe")
	code := 1
	if output, err := exec.Command("go", "build", "-o", binary, ".").CombinedOutput(); err != nil {
		fmt.Printf("%v\n%s", err, output)
	} else {
		code = testdb.Main(m)
	}
	_ = os.RemoveAll(dir)
	os.Exit(code)
}

// operator runs the built program on a database.
type operator struct {
	*testing.T
	*testdb.Database
}

func onEachServer(t *testing.T, test func(operator)) {
	t.Parallel()
	testdb.Each(t, func(t *testing.T, d *testdb.Database) { test(operator{t, d}) }, testdb.Postgres, testdb.MySQL, testdb.SQLServer)
}

func withoutDatabase(t *testing.T) operator { return operator{t, &testdb.Database{}} }

type result struct {
	code           int
	stdout, stderr string
}

func (o operator) command(args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(o.Context(), patience)
	o.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Env = append(os.Environ(), "APPLOCK_DSN="+o.DSN)
	return cmd
}

func (o operator) typing(input string, args ...string) result {
	var stdout, stderr bytes.Buffer
	cmd := o.command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	_ = cmd.Run()
	return result{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func (o operator) applock(args ...string) result { return o.typing("", args...) }

func (o operator) list(args ...string) (rows []row) {
	r := o.applock(append([]string{"ls", "-json"}, args...)...)
	require.Zero(o, r.code, r.stderr)
	require.NoError(o, json.Unmarshal([]byte(r.stdout), &rows))
	return rows
}

func (o operator) needsListing() {
	if o.Babelfish {
		o.Skip("Babelfish has no sys.dm_tran_locks")
	}
}

// letAge makes the present holders and waiters old enough for kill. MySQL tells times in whole seconds.
func (o operator) letAge() {
	if o.Engine == testdb.MySQL && !o.MariaDB {
		time.Sleep(time.Second)
	}
}

func (o operator) pool() *gorm.DB {
	db := o.Open(o)
	require.NoError(o, db.Use(applock.New(applock.Timeout(patience))))
	return db
}

// hold holds names until the test ends, and returns the session.
func (o operator) hold(names ...string) (tx *gorm.DB, session int64) {
	tx = o.pool().Begin()
	require.NoError(o, applock.Acquire(tx, names))
	o.Cleanup(func() { tx.Rollback() })
	return tx, o.SessionID(o, tx.Statement.ConnPool)
}

// wait returns once the server has a waiter for name.
func (o operator) wait(name string) <-chan error {
	db, done := o.pool(), make(chan error, 1)
	go func() { done <- applock.WithAppLock(db, name, nothing) }()
	require.Eventually(o, func() bool { return o.Waiters(o) == 1 }, patience, 5*time.Millisecond)
	return done
}

func nothing(*gorm.DB) error { return nil }

func (o operator) try(name string) error {
	return applock.WithAppLock(o.pool(), name, nothing, applock.Timeout(0))
}

func TestHelpShowsNoDSN(t *testing.T) {
	o := operator{t, &testdb.Database{DSN: "postgres://me:s3cret@host/db"}}
	for args, want := range map[string]string{"-h": "APPLOCK_DSN", "help": "requeue", "ls --help": "-watch", "help kill": "-yes", "run -h": "75", "key -h": "-database"} {
		r := o.applock(strings.Fields(args)...)
		assert.Zero(t, r.code, args)
		assert.Contains(t, r.stdout, want)
		assert.NotContains(t, r.stdout, "s3cret")
	}
}

func TestMistakesGiveOneLineAndNoPassword(t *testing.T) {
	// This server hangs up on everybody.
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	address := listener.Addr().String()
	_, port, _ := net.SplitHostPort(address)
	dsn := "postgres://me:s3cret@" + address + "/db"
	ls := func(dsn string) []string { return []string{"ls", "-dsn", dsn} }

	for _, c := range []struct {
		want string
		args []string
	}{
		{"give a command", nil},
		{"unknown command list", []string{"list"}},
		{"unknown command", []string{dsn, "ls"}},
		{"not defined: -dns", []string{"ls", "-dns=" + dsn}},
		{"not defined", []string{"ls", "-dsn:" + dsn}},
		{"30s", []string{"run", "-timeout", "soon", "a", "--", "true"}},
		{"then --", []string{"run", "a", "true"}},
		{"-slots", []string{"run", "-once-per", "1h", "-slots", "2", "a", "--", "true"}},
		{"whole seconds", []string{"run", "-once-per", "0", "a", "--", "true"}},
		{"-once-per", []string{"run", "-once-table", "t", "a", "--", "true"}},
		{"needs -lock-table", []string{"ls", "-keep-server-locks"}},
		{"do not exclude", []string{"key", "-lock-table", "locks", "a"}},
		{"not sqlserver", []string{"ddl", "mssql", "locks"}},
		{"no file", ls(":memory:")},
		{"takes a dialect", []string{"ddl"}},
		{"is not sqlserver", []string{"ddl", "oracle"}},
		{"is not sqlserver", []string{"ddl", dsn}},
		{"unknown table", []string{"ddl", "mysql", "jobs"}},
		{"one table", []string{"ddl", "-table", "t", "mysql"}},
		{"a-z", []string{"ddl", "-table", "t;drop", "mysql", "once"}},
		{"only for outbox", []string{"ddl", "-upgrade", "headers", "mysql", "once"}},
		{"IDs", []string{"discard"}},
		{"no arguments", []string{"backlog", "a"}},
		{"one name", []string{"kill"}},
		{"one name", []string{"key"}},
		{"the name is empty", []string{"key", ""}},
		{"APPLOCK_DSN", []string{"ls"}},
		{"no known form", ls("s3cret")},
		{"SQLite", ls("app.db")},
		{"JDBC", ls("jdbc:" + dsn)},
		{"scheme", ls("oracle://me:s3cret@" + address)},
		{"percent-encode", ls("postgres://me:s3cret%@" + address + "/db")},
		{"percent-encode", ls("postgres://127.0.0.1:" + port + "/s3cret@" + address + "/db")},
		{"sslmode", ls(dsn + "?sslmode=maybe")},
		{"tcp(host:3306)", ls("me:s3cret@" + address + "/db")},
		{"names no database", ls("me:s3cret@tcp(" + address + ")/")},
		{"names no database", ls("sqlserver://me:s3cret@" + address)},
		{"Entra", ls("sqlserver://" + address + "?database=db&fedauth=ActiveDirectoryDefault")},
		{"cannot connect", ls(dsn)},
		{"cannot connect", ls("host=127.0.0.1 port=" + port + " user=s3cret password=s3cret")},
		{"cannot connect", ls("me:s3cret@tcp(" + address + ")/db")},
		{"cannot connect", ls("sqlserver://me:s3cret@" + address + "?database=db")},
		{"cannot connect", ls("Server=127.0.0.1," + port + ";User Id=me;Password=s3cret;Database=db")},
	} {
		r := withoutDatabase(t).applock(c.args...)
		assert.Positive(t, r.code, c.args)
		assert.Empty(t, r.stdout, c.args)
		assert.Regexp(t, `^applock: [^\n]+\n$`, r.stderr, c.args)
		assert.Contains(t, r.stderr, c.want, c.args)
		assert.NotContains(t, r.stderr, "s3cret", c.args)
	}
}
