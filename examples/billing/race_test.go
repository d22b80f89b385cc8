package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/examples/internal/demo"
	"github.com/gorm-applock/applock/internal/testdb"
)

const processes, rounds = 3, 8

// race is a replica of the service, and its client. In each round it sends a draft under a key that
// all processes share and another under its own, and then finalizes the round's invoice under its own.
func race(dsn, providerURL string) (err error) {
	db, err := demo.Open(dsn)
	if err != nil {
		return err
	}
	payments, err := url.Parse(providerURL)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() {
		done <- run(ctx, db, listener, httputil.NewSingleHostReverseProxy(payments), &provider{})
		_ = listener.Close()
	}()
	defer func() {
		stop()
		err = errors.Join(err, <-done)
	}()

	base := "http://" + listener.Addr().String()
	if _, err := request(http.MethodGet, base+"/metrics", "", ""); err != nil {
		return err
	}
	demo.AwaitStart()
	for round := 1; round <= rounds; round++ {
		own := fmt.Sprint(os.Getpid(), "-", round)
		for _, r := range [][2]string{{"/invoices", fmt.Sprint(round)}, {"/invoices", own}, {fmt.Sprintf("/invoices/%d/finalize", round), own + "f"}} {
			a, err := request(http.MethodPost, base+r[0], r[1], `{"cents": 12500}`)
			for err == nil && (a.status == http.StatusServiceUnavailable || strings.Contains(a.body, "#key-in-use")) {
				a, err = request(http.MethodPost, base+r[0], r[1], `{"cents": 12500}`)
			}
			if err != nil {
				return err
			}
			fmt.Println(a.status, a.replayed)
		}
	}
	return awaitCharges(providerURL)
}

// awaitCharges keeps this replica's relay running until the provider has all charges.
func awaitCharges(providerURL string) error {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		a, err := request(http.MethodGet, providerURL, "", "")
		if err != nil || strings.Count(a.body, "invoice") >= rounds {
			return err
		}
	}
	return errors.New("some charges were never sent")
}

func TestRacingProcessesNumberAndChargeEachInvoiceOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		payments := &provider{}
		server := httptest.NewServer(payments)
		defer server.Close()
		dsn := d.DSN
		if d.Engine == testdb.SQLite {
			dsn = filepath.Join(t.TempDir(), "billing.db")
		}
		db, err := demo.Open(dsn) // a new SQLite file changes its journal mode, which does not wait
		require.NoError(t, err)
		pool, err := db.DB()
		require.NoError(t, err)
		defer func() { _ = pool.Close() }()

		printed, err := demo.Race(dsn, slices.Repeat([]string{server.URL}, processes)...)
		require.NoError(t, err)
		answers := map[string]int{}
		for line := range strings.SplitSeq(strings.Join(printed, "\n"), "\n") {
			answers[line]++
		}
		const drafts, losers = rounds * (1 + processes), rounds * (processes - 1)
		require.Equal(t, map[string]int{"201 false": drafts, "201 true": losers, "200 false": rounds, "409 false": losers}, answers)
		last, err := invoices{db}.lastNumber(t.Context(), "acme")
		require.NoError(t, err)
		require.EqualValues(t, drafts, last)
		require.Len(t, payments.list(), rounds)
	}, engines...)
}
