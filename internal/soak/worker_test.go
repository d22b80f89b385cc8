package soak_test

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"io"
	"os"
	"runtime/debug"
	"sync"
	"time"

	"go.uber.org/goleak"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

const poolSize = 8

// worker is the application: the test binary run again, obeying its standard input.
type worker struct {
	db             *gorm.DB
	joining        *gorm.DB // the same pool, with JoinContext
	pool           *sql.DB
	baseline       goleak.Option
	settings       workerSettings
	stopBackground func() error
	jobs           sync.Map // call number to *job
	output         sync.Mutex
}

func runWorker(encoded string) error {
	debug.SetGCPercent(400) // the heap is so small that it would be collected all the time
	w, err := openWorker(encoded)
	if err != nil {
		return err
	}
	w.stopBackground = w.startBackground()
	// The input ends with the test, so no worker outlives it.
	for input := json.NewDecoder(os.Stdin); err == nil; {
		var c command
		if err = input.Decode(&c); err == nil {
			w.obey(c)
		}
	}
	if errors.Is(err, io.EOF) {
		return w.pool.Close()
	}
	return err
}

func openWorker(encoded string) (w *worker, err error) {
	var settings workerSettings
	if err := json.Unmarshal([]byte(encoded), &settings); err != nil {
		return nil, err
	}
	w = &worker{settings: settings, baseline: goleak.IgnoreCurrent()}
	var dialector gorm.Dialector
	if engine := testdb.Engine(settings.Engine); settings.Connector {
		dialector = testdb.WrappedDialector(engine, settings.DSN, applock.Connector)
	} else {
		dialector = testdb.Dialector(engine, settings.DSN)
	}
	if w.db, err = gorm.Open(dialector, &gorm.Config{Logger: logger.Discard}); err != nil {
		return nil, err
	}
	if w.pool, err = w.db.DB(); err != nil {
		return nil, err
	}
	w.pool.SetMaxOpenConns(poolSize)
	w.pool.SetMaxIdleConns(poolSize)
	dialector = postgres.New(postgres.Config{Conn: w.pool})
	if settings.Engine == string(testdb.MySQL) {
		dialector = mysql.New(mysql.Config{Conn: w.pool})
	}
	if w.joining, err = gorm.Open(dialector, &gorm.Config{Logger: logger.Discard}); err != nil {
		return nil, err
	}
	return w, errors.Join(w.db.Use(applock.New(settings.options()...)), w.joining.Use(applock.New(append(settings.options(), applock.JoinContext())...)))
}

func (s workerSettings) options() []applock.Option {
	timeout, heartbeat := 2*time.Second, time.Second
	switch {
	case s.Patient && s.LockTable: // a takeover waits for five heartbeats
		timeout = patience
	case s.Patient:
		timeout, heartbeat = patience, patience
	case s.LockTable:
		heartbeat = leaseHeartbeat
	}
	opts := []applock.Option{applock.Principal(cmp.Or(s.Principal, "public")), applock.Isolation(s.Isolation),
		applock.Timeout(timeout), applock.Heartbeat(heartbeat), applock.Retry(1)}
	if s.LockTable {
		opts = append(opts, applock.LockTable(""))
	}
	return opts
}

// emit writes unbuffered, so that what a worker has said survives its death.
func (w *worker) emit(e event) {
	w.output.Lock()
	defer w.output.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(e); err != nil {
		panic(err)
	}
}

func (w *worker) obey(c command) {
	switch c.Verb {
	case ping:
		w.emit(answer(c.Call, nil))
	case begin:
		ctx, stop := context.WithCancel(context.Background())
		j := &job{request: c.Request, worker: w, db: w.db.WithContext(ctx), call: c.Call, cancel: stop, resumed: make(chan struct{})}
		w.jobs.Store(c.Call, j)
		go j.serve()
	case resume:
		if j, ok := w.jobs.Load(c.Call); ok {
			close(j.(*job).resumed)
		}
	case cancel:
		if j, ok := w.jobs.Load(c.Call); ok {
			j.(*job).cancel()
		}
	case cancelAll:
		for _, j := range w.jobs.Range {
			j.(*job).cancel()
		}
	case retire:
		w.emit(answer(c.Call, w.stopBackground()))
	case settle:
		w.emit(answer(c.Call, eventually(w.holdsNothing)))
	case shed:
		w.emit(answer(c.Call, w.shed()))
	}
}

func (w *worker) notify(n notice) { w.emit(event{Notice: n}) }

// report tells the test of a violation, and returns it.
func (w *worker) report(violation error) error {
	w.notify(notice{Violation: violation.Error()})
	return violation
}
