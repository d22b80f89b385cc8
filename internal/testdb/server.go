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
	// ddl has databases created and dropped in turn, which Babelfish needs.
	ddl     sync.Mutex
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

func throwaway(e Engine) (*server, error) {
	prepare, ok := map[Engine]func(*process) (string, error){Postgres: preparePostgres, MySQL: prepareMariaDB}[e]
	if !ok {
		return nil, fmt.Errorf("%w: it cannot be started by the tests", errAbsent)
	}
	p, err := newProcess()
	if err != nil {
		return nil, err
	}
	s := &server{engine: e, process: p}
	if s.dsn, err = prepare(p); err == nil {
		err = s.launch()
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func preparePostgres(p *process) (dsn string, err error) {
	if err := p.run("initdb", "-D", p.path("data"), "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"); err != nil {
		return "", err
	}
	p.command = []string{"postgres", "-D", p.path("data"), "-h", "127.0.0.1", "-p", p.port, "-k", "", "-F", "-N", "400",
		"--max_locks_per_transaction=256", "--deadlock_timeout=100ms", "--full_page_writes=off"}
	return "postgres://postgres@127.0.0.1:" + p.port + "/postgres?sslmode=disable", nil
}

func prepareMariaDB(p *process) (dsn string, err error) {
	common := []string{"--no-defaults", "--datadir=" + p.path("data"), "--tmpdir=" + p.dir, "--innodb-log-file-size=32M", "--innodb-flush-log-at-trx-commit=2"}
	if err := p.run("mariadb-install-db", append(common, "--auth-root-authentication-method=normal", "--skip-test-db")...); err != nil {
		return "", err
	}
	p.command = append(append([]string{"mariadbd"}, common...), "--bind-address=127.0.0.1", "--port="+p.port, "--socket="+p.path("socket"),
		"--max-connections=400", "--character-set-server=utf8mb4", "--debug-no-sync", "--max-connect-errors=1000000")
	return "root@tcp(127.0.0.1:" + p.port + ")/", nil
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
	return nil
}

// disconnect closes the idle admin connections, which a restart would leave stale.
func (s *server) disconnect() {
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
