package testdb

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"
)

type server struct {
	engine  Engine
	dsn     string
	version string
	admin   *gorm.DB
	// copiesFiles says that CREATE DATABASE is cheaper with checkpoints than through PostgreSQL's log.
	copiesFiles bool
	// ddl has SQL Server's databases created and dropped in turn, which Babelfish needs. It guards spares too.
	ddl     sync.Mutex
	spares  []string
	process *process // nil for an existing server
}

func sharedServer(e Engine) (*server, error) {
	variable := "APPLOCK_TEST_" + strings.ToUpper(string(e)) + "_DSN"
	if dsn := os.Getenv(variable); dsn != "" {
		s := &server{engine: e, dsn: dsn}
		return s, s.connect()
	}
	s, err := throwaway(e)
	if err != nil {
		return nil, fmt.Errorf("%w, and %s is not set", err, variable)
	}
	return s, nil
}

// throwaway starts a server of its own, with more arguments.
func throwaway(e Engine, args ...string) (*server, error) {
	s, err := unstarted(e)
	if err != nil {
		return nil, err
	}
	s.process.command = append(s.process.command, args...)
	if err := s.launch(); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func unstarted(e Engine) (*server, error) {
	prepare, ok := map[Engine]func(*process) (string, error){Postgres: preparePostgres, MySQL: prepareMariaDB}[e]
	if !ok {
		return nil, fmt.Errorf("%w: it cannot be started by the tests", errAbsent)
	}
	p, err := newProcess()
	if err != nil {
		return nil, err
	}
	s := &server{engine: e, process: p}
	if s.dsn, err = prepare(p); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// The servers never wait for the disk. What they commit outlives their crash, but not the machine's.

func preparePostgres(p *process) (dsn string, err error) {
	p.command = []string{"postgres", "-D", p.path("data"), "-h", "127.0.0.1", "-p", p.port, "-k", "", "-F", "-N", "400",
		"--max_locks_per_transaction=256", "--deadlock_timeout=100ms", "--full_page_writes=off", "--shared_buffers=32MB",
		"--wal_init_zero=off", "--wal_keep_size=64MB", "--log_checkpoints=off", "--checkpoint_flush_after=0", "--bgwriter_flush_after=0",
		"--wal_retrieve_retry_interval=100ms"}
	return "postgres://postgres@" + p.address() + "/postgres?sslmode=disable",
		p.install("initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync", "--wal-segsize=1")
}

func prepareMariaDB(p *process) (dsn string, err error) {
	const logSize = "--innodb-log-file-size=8M"
	p.command = []string{"mariadbd", "--no-defaults", "--datadir=" + p.path("data"), "--tmpdir=" + p.dir, logSize,
		"--bind-address=127.0.0.1", "--port=" + p.port, "--socket=" + p.path("socket"),
		"--max-connections=400", "--character-set-server=utf8mb4", "--max-connect-errors=1000000",
		"--debug-no-sync", "--innodb-flush-log-at-trx-commit=2", "--innodb-flush-method=nosync", "--skip-innodb-doublewrite",
		"--skip-innodb-buffer-pool-load-at-startup", "--aria-pagecache-buffer-size=8M", "--key-buffer-size=1M"}
	return "root@tcp(" + p.address() + ")/",
		p.install("mariadb-install-db", "--no-defaults", "--datadir=./data", "--tmpdir=.", logSize, "--auth-root-authentication-method=normal", "--skip-test-db")
}

// launch starts the server's process and waits until it answers.
func (s *server) launch() error { return s.process.start(s.connect) }

func (s *server) connect() error {
	if s.admin == nil {
		// An older GORM leaves the pool open if its ping fails.
		admin, err := gorm.Open(Dialector(s.engine, s.dsn), &gorm.Config{Logger: logger.Discard, DisableAutomaticPing: true})
		if err != nil {
			return err
		}
		s.admin = admin
	}
	query := "SELECT version()"
	if s.engine == SQLServer {
		query = "SELECT @@VERSION"
	}
	var version string
	if err := s.admin.Raw(query).Scan(&version).Error; err != nil || s.version != "" {
		return err
	}
	s.version = version
	if s.engine == Postgres {
		return s.admin.Raw("SELECT current_setting('fsync') = 'off' AND current_setting('server_version_num')::int >= 150000").Scan(&s.copiesFiles).Error
	}
	return nil
}

// disconnect closes the idle admin connections, which a restart would leave stale.
func (s *server) disconnect() {
	if s.admin == nil {
		return
	}
	if pool, err := s.admin.DB(); err == nil {
		const defaultIdle = 2
		pool.SetMaxIdleConns(0)
		pool.SetMaxIdleConns(defaultIdle)
	}
}

func (s *server) close() {
	if s.admin != nil {
		if pool, err := s.admin.DB(); err == nil {
			_ = pool.Close()
		}
	}
	if s.process != nil {
		s.process.remove()
	}
}

const startTimeout = time.Minute
