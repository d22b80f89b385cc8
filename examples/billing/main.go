// Billing is a layered HTTP service that finalizes an invoice and charges it once, however often the
// request is sent. README.md says what to copy.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/examples/internal/demo"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
	"github.com/gorm-applock/applock/slogapplock"
)

// Not the default tables: on a shared database, this relay must not take real messages.
const (
	onceTable   once.Table   = "applock_demo_billing_once"
	outboxTable outbox.Table = "applock_demo_billing_outbox"
)

// TableName keeps these invoices apart from those of the other examples.
func (Invoice) TableName() string { return "applock_demo_billing_tenant_invoices" }

func main() {
	addr := flag.String("addr", "127.0.0.1:8481", "where to listen; the service has no authentication")
	demo.Main(func(dsn string) error {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		context.AfterFunc(ctx, stop) // a second Ctrl-C does not wait

		db, err := demo.Open(dsn)
		if err != nil {
			return err
		}
		pool, err := db.DB()
		if err != nil {
			return err
		}
		defer func() { _ = pool.Close() }()
		pool.SetMaxOpenConns(20)

		listener, err := net.Listen("tcp", *addr)
		if err != nil {
			return fmt.Errorf("%w; choose another -addr", err)
		}
		defer func() { _ = listener.Close() }()
		return run(ctx, db, listener, &provider{}, &provider{})
	})
}

// run serves, and relays to the provider's two endpoints, until ctx ends.
func run(ctx context.Context, db *gorm.DB, listener net.Listener, payments, receipts http.Handler) error {
	measure, metrics, err := newMetrics()
	if err != nil {
		return err
	}
	warn, err := slogapplock.New(slogapplock.Config{})
	if err != nil {
		return err
	}
	if err := db.Use(applock.New(applock.JoinContext(), applock.Observe(measure), applock.Observe(warn))); err != nil {
		return err
	}
	if err := errors.Join(applock.Check(db), migrate(db.WithContext(ctx))); err != nil {
		return err
	}
	mux, err := routes(db)
	if err != nil {
		return err
	}
	mux.Handle("GET /metrics", metrics)
	mux.Handle("/provider/charges", payments)
	mux.Handle("/provider/receipts", receipts)

	url := "http://" + listener.Addr().String()
	relay := outboxTable.NewRelay(db, sendToProvider(url+"/provider"),
		outbox.OnError(func(err error) { slog.Error("relaying failed", "error", err) }))
	slog.Info("serving", "url", url)
	return serve(ctx, listener, mux, relay)
}

// serve stops the relay and then lets running requests finish. What they queue waits in the
// outbox for the next start.
func serve(ctx context.Context, listener net.Listener, handler http.Handler, relay *outbox.Relay) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	// The timeout is the budget of a request's transaction, and so of its locks.
	server := &http.Server{Handler: http.TimeoutHandler(handler, 15*time.Second, "timed out"), ReadTimeout: 10 * time.Second}
	served := make(chan error, 1)
	go func() {
		served <- server.Serve(listener)
		stop()
	}()
	err := relay.Run(ctx)

	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 20*time.Second)
	defer cancel()
	err = errors.Join(err, server.Shutdown(grace))
	if failed := <-served; !errors.Is(failed, http.ErrServerClosed) {
		err = errors.Join(err, failed)
	}
	return err
}
