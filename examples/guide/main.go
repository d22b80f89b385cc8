// Guide runs the five steps of docs/guide.md on a temporary SQLite file. The code to copy is in
// race.go, wallet.go and http.go.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/examples/internal/demo"
	"github.com/gorm-applock/applock/once"
	"github.com/gorm-applock/applock/outbox"
)

const demoAccount = 7

// There is no -dsn flag: on a shared database, this relay would take real messages.
func main() {
	dir, err := os.MkdirTemp("", "applock-guide-")
	if err != nil {
		log.Fatal(err)
	}
	db, err := demo.Open(filepath.Join(dir, "guide.db"))
	if err == nil {
		err = run(context.Background(), db, os.Stdout)
	}
	_ = os.RemoveAll(dir)
	if err != nil {
		log.Fatal(err)
	}
}

// run starts each step with a balance of 100, and prints what is left.
func run(ctx context.Context, db *gorm.DB, out io.Writer) error {
	if err := db.Use(applock.New(applock.JoinContext())); err != nil {
		return err
	}
	var meet meeting
	err := errors.Join(once.Migrate(db), outbox.Migrate(db),
		db.Callback().Create().Before("gorm:begin_transaction").Register("guide:meet", meet.wait))
	if err != nil {
		return err
	}
	w := wallet{db, ledger{db}}
	const brief = 100 * time.Millisecond // under a lock, the other call never comes

	for i, step := range []struct {
		name string
		do   func() (string, error)
	}{
		{"no lock", func() (string, error) {
			return meet.twice(time.Minute, func() error { return withdraw(db, demoAccount, 80) })
		}},
		{"lock", func() (string, error) {
			return meet.twice(brief, func() error { return withdrawLocked(db, demoAccount, 80) })
		}},
		{"context", func() (string, error) {
			return meet.twice(brief, func() error { return w.withdraw(ctx, demoAccount, 80) })
		}},
		{"middleware", func() (string, error) { return postTwice(db, w.withdraw, "7f3a") }},
		{"outbox", func() (string, error) { return payAndRelay(ctx, w) }},
	} {
		if err := errors.Join(demo.Reset(db, &Entry{}), w.ledger.add(ctx, Entry{Account: demoAccount, Cents: 100})); err != nil {
			return err
		}
		result, err := step.do()
		if err != nil {
			return err
		}
		balance, err := w.ledger.balance(ctx, demoAccount)
		if err != nil {
			return err
		}
		_, _ = fmt.Fprintf(out, "%d. %s: %s, balance %d\n", i+1, step.name, result, balance)
	}
	return nil
}

// meeting makes two calls overlap as badly as they can: the first to write waits for the other.
type meeting struct {
	point    chan struct{}
	patience time.Duration
}

func (m *meeting) wait(*gorm.DB) {
	select {
	case m.point <- struct{}{}:
	case <-m.point:
	case <-time.After(m.patience):
	}
}

func (m *meeting) twice(patience time.Duration, call func() error) (string, error) {
	*m = meeting{make(chan struct{}), patience}
	defer func() { *m = meeting{} }()
	results := make(chan error)
	for range 2 {
		go func() { results <- call() }()
	}
	accepted := 0
	for _, err := range []error{<-results, <-results} {
		if err == nil {
			accepted++
		} else if !errors.Is(err, errTooLow) {
			return "", err
		}
	}
	return fmt.Sprintf("%d of 2 withdrawals accepted", accepted), nil
}

// postTwice withdraws 30, and repeats the request as a client does that got no answer.
func postTwice(db *gorm.DB, withdraw useCase, key string) (string, error) {
	service, err := routes(db, withdraw)
	if err != nil {
		return "", err
	}
	post := func() int {
		request := httptest.NewRequest(http.MethodPost, "/withdrawals", strings.NewReader(`{"cents": 30}`))
		request.Header.Set("Idempotency-Key", key)
		response := httptest.NewRecorder()
		service.ServeHTTP(response, request)
		return response.Code
	}
	return fmt.Sprintf("answered %d and %d", post(), post()), nil
}

// payAndRelay posts a payout twice, and runs a relay until the bank has been called.
func payAndRelay(ctx context.Context, w wallet) (string, error) {
	if _, err := postTwice(w.db, w.payOut, "90c1"); err != nil {
		return "", err
	}
	backlog, err := outbox.Backlog(w.db)
	if err != nil {
		return "", err
	}
	ctx, stop := context.WithTimeout(ctx, time.Minute)
	defer stop()
	var sent []byte
	err = relayPayouts(ctx, w.db, func(_ context.Context, _ string, payout []byte) error {
		sent = payout
		stop()
		return nil
	})
	return fmt.Sprintf("%d payout stored, the bank got %s", backlog.Pending, sent), err
}
