package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applocktest"
	"github.com/gorm-applock/applock/examples/internal/demo"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
	"github.com/gorm-applock/applock/slogapplock"
)

func TestMain(m *testing.M) {
	if providerURL := demo.Role(); providerURL != "" {
		demo.Main(func(dsn string) error { return race(dsn, providerURL) })
		return
	}
	os.Exit(testdb.Main(m))
}

var (
	engines     = []testdb.Engine{testdb.SQLite, testdb.Postgres}
	firstCharge = Charge{Invoice: 1, Cents: 12500, Currency: "EUR"}
)

// start runs the service until stop, or the end of the test.
func start(t *testing.T, d *testdb.Database, payments http.Handler) (url string, stop func()) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	db, done := d.Open(t), make(chan error, 1)
	go func() {
		done <- run(ctx, db, listener, payments, &provider{})
		_ = listener.Close()
	}()
	stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(t, <-done)
	})
	t.Cleanup(stop)
	return "http://" + listener.Addr().String(), stop
}

type answer struct {
	status   int
	body     string
	replayed bool
}

func request(method, url, key, body string) (answer, error) {
	r, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return answer{}, err
	}
	r.Close = true
	if key != "" {
		r.Header.Set("Idempotency-Key", key)
	}
	response, err := http.DefaultClient.Do(r)
	if err != nil {
		return answer{}, err
	}
	text, err := io.ReadAll(response.Body)
	return answer{response.StatusCode, string(text), response.Header.Get("Idempotent-Replayed") == "true"}, errors.Join(err, response.Body.Close())
}

func send(t *testing.T, method, url, key string) answer {
	t.Helper()
	a, err := request(method, url, key, `{"cents": 12500}`)
	assert.NoError(t, err)
	return a
}

func draft(t *testing.T, url string) {
	t.Helper()
	require.Equal(t, http.StatusCreated, send(t, http.MethodPost, url+"/invoices", "draft").status)
}

func post(t *testing.T, url, invoice, key string) answer {
	t.Helper()
	return send(t, http.MethodPost, url+"/invoices/"+invoice+"/finalize", key)
}

// awaitRelay polls, because only the table shows that the relay has nothing left to send.
func awaitRelay(t *testing.T, d *testdb.Database) {
	t.Helper()
	db := d.Open(t)
	require.Eventually(t, func() bool {
		backlog, err := outboxTable.Backlog(db)
		return err == nil && backlog == outbox.Stats{}
	}, 30*time.Second, 20*time.Millisecond)
}

func TestRetryChargesOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		payments := &provider{}
		url, stop := start(t, d, payments)
		draft(t, url)
		const finalized = `{"number":1,"cents":12500,"currency":"EUR","status":"finalized"}` + "\n"
		require.Equal(t, answer{http.StatusOK, finalized, false}, post(t, url, "1", "k1"))
		assert.Equal(t, answer{http.StatusOK, finalized, true}, post(t, url, "1", "k1"))
		assert.Equal(t, http.StatusConflict, post(t, url, "1", "k2").status)
		assert.Equal(t, http.StatusUnprocessableEntity, post(t, url, "2", "k1").status)
		assert.Equal(t, http.StatusBadRequest, post(t, url, "2", "").status)
		assert.Equal(t, http.StatusBadRequest, post(t, url, "x", "k3").status)
		assert.Equal(t, http.StatusNotFound, post(t, url, "7", "k4").status)

		require.NoError(t, d.Open(t).Create(&Invoice{Number: 8, Tenant: "other", Cents: 1, Status: "draft"}).Error)
		assert.Equal(t, http.StatusNotFound, post(t, url, "8", "k5").status)

		metrics := send(t, http.MethodGet, url+"/metrics", "").body
		assert.Contains(t, metrics, `applock_acquisitions_total{applock_outcome="granted",applock_owner="transaction"}`)
		assert.Contains(t, metrics, "applock_transaction_oldest_age_seconds")
		assert.NotContains(t, metrics, "applock_order_violations_total")

		stop()
		url, _ = start(t, d, payments)
		assert.Equal(t, answer{http.StatusOK, finalized, true}, post(t, url, "1", "k1"))
		assert.Equal(t, http.StatusConflict, post(t, url, "1", "k6").status)
		awaitRelay(t, d)
		assert.Equal(t, []Charge{firstCharge}, payments.list())
	}, engines...)
}

func TestLostAnswerOfProviderChargesOnce(t *testing.T) {
	t.Parallel()
	d, payments, calls := testdb.New(t, testdb.SQLite), &provider{}, make(chan struct{}, 100)
	url, _ := start(t, d, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		payments.ServeHTTP(w, r)
		if calls <- struct{}{}; len(calls) == 1 {
			w.WriteHeader(http.StatusBadGateway)
		}
	}))
	draft(t, url)
	require.Equal(t, http.StatusOK, post(t, url, "1", "k").status)
	awaitRelay(t, d)
	assert.Len(t, calls, 2)
	assert.Equal(t, []Charge{firstCharge}, payments.list())
}

func TestReceiptFollowsAfterItsDelay(t *testing.T) {
	t.Parallel()
	d, payments := testdb.New(t, testdb.SQLite), &provider{}
	url, _ := start(t, d, payments)
	began := time.Now()
	draft(t, url)
	require.Equal(t, http.StatusOK, post(t, url, "1", "k").status)
	require.Eventually(t, func() bool {
		return strings.Contains(send(t, http.MethodGet, url+"/provider/receipts", "").body, "12500")
	}, 30*time.Second, 20*time.Millisecond)
	assert.GreaterOrEqual(t, time.Since(began), receiptDelay)
	assert.Equal(t, []Charge{firstCharge}, payments.list())
}

func TestRedirectIsNoCharge(t *testing.T) {
	t.Parallel()
	mux := http.NewServeMux()
	mux.Handle("/old/charges", http.RedirectHandler("/new", http.StatusFound))
	mux.Handle("/new", &provider{})
	server := httptest.NewServer(mux)
	defer server.Close()
	require.ErrorContains(t, sendToProvider(server.URL+"/old")(t.Context(), outbox.Message{ID: "1", Topic: "charge"}), "302")
}

func withDraft(t *testing.T, db *gorm.DB) billing {
	require.NoError(t, migrate(db))
	b := newBilling(db)
	_, err := b.draft(t.Context(), "acme", 12500)
	require.NoError(t, err)
	return b
}

func TestFailureLeavesDraft(t *testing.T) {
	t.Parallel()
	db, recorder := testdb.New(t, testdb.SQLite).Open(t), applocktest.NewRecorder(t)
	require.NoError(t, db.Use(applock.New(applock.JoinContext(), recorder)))
	b := withDraft(t, db)

	recorder.FailNext("invoice:acme:1", applock.ErrTimeout)
	_, err := b.finalize(t.Context(), "acme", 1)
	require.ErrorIs(t, err, applock.ErrTimeout)

	require.NoError(t, db.Migrator().DropTable(string(outboxTable)))
	_, err = b.finalize(t.Context(), "acme", 1)
	require.ErrorContains(t, err, string(outboxTable))

	invoice, err := b.invoices.get(t.Context(), "acme", 1)
	require.NoError(t, err)
	assert.Equal(t, "draft", invoice.Status)
}

// An example is inside applock's module, and must still count as a caller.
func TestWarningNamesThisExample(t *testing.T) {
	t.Parallel()
	var log strings.Builder
	observer, err := slogapplock.New(slogapplock.Config{Logger: slog.New(slog.NewTextHandler(&log, nil)), SlowWait: time.Nanosecond})
	require.NoError(t, err)
	db := testdb.New(t, testdb.SQLite).Open(t)
	require.NoError(t, db.Use(applock.New(applock.JoinContext(), applock.Observe(observer))))
	b := withDraft(t, db)
	_, err = b.finalize(t.Context(), "acme", 1)
	require.NoError(t, err)
	assert.Regexp(t, `caller=\S*examples/billing/usecases\.go:\d+ resource=invoice:acme:1`, log.String())
}
