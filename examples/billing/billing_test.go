package main

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/applocktest"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
	"github.com/gorm-applock/applock/slogapplock"
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

var chargeOf481 = Charge{InvoiceID: 481, Cents: 12500, Currency: "EUR"}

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

func send(t *testing.T, method, url, key string) answer {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, url, nil)
	if !assert.NoError(t, err) {
		return answer{}
	}
	request.Close = true
	if key != "" {
		request.Header.Set("Idempotency-Key", key)
	}
	response, err := http.DefaultClient.Do(request)
	if !assert.NoError(t, err) {
		return answer{}
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	assert.NoError(t, err)
	return answer{response.StatusCode, string(body), response.Header.Get("Idempotent-Replayed") == "true"}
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
		const finalized = `{"id":481,"cents":12500,"currency":"EUR","status":"finalized"}` + "\n"
		require.Equal(t, answer{http.StatusOK, finalized, false}, post(t, url, "481", "k1"))
		assert.Equal(t, answer{http.StatusOK, finalized, true}, post(t, url, "481", "k1"))
		assert.Equal(t, http.StatusConflict, post(t, url, "481", "k2").status)
		assert.Equal(t, http.StatusUnprocessableEntity, post(t, url, "482", "k1").status)
		assert.Equal(t, http.StatusBadRequest, post(t, url, "482", "").status)
		assert.Equal(t, http.StatusBadRequest, post(t, url, "0", "k3").status)
		assert.Equal(t, http.StatusNotFound, post(t, url, "7", "k4").status)

		require.NoError(t, d.Open(t).Create(&Invoice{ID: 8, Tenant: "other", Cents: 1, Status: "draft"}).Error)
		assert.Equal(t, http.StatusNotFound, post(t, url, "8", "k5").status)

		metrics := send(t, http.MethodGet, url+"/metrics", "").body
		assert.Contains(t, metrics, `applock_acquisitions_total{applock_outcome="granted",applock_owner="transaction"}`)
		assert.Contains(t, metrics, "applock_transaction_oldest_age_seconds")
		assert.NotContains(t, metrics, "applock_order_violations_total")

		stop()
		url, _ = start(t, d, payments)
		assert.Equal(t, answer{http.StatusOK, finalized, true}, post(t, url, "481", "k1"))
		assert.Equal(t, http.StatusConflict, post(t, url, "481", "k6").status)
		awaitRelay(t, d)
		assert.Equal(t, []Charge{chargeOf481}, payments.list())
	})
}

func TestRaceOnTwoReplicasChargesOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		payments := &provider{}
		var urls [2]string
		for i := range urls {
			urls[i], _ = start(t, d, payments)
			require.Equal(t, http.StatusOK, send(t, http.MethodGet, urls[i]+"/metrics", "").status)
		}
		var wg sync.WaitGroup
		statuses := make([]int, 12)
		for i := range statuses {
			wg.Go(func() { statuses[i] = post(t, urls[i%2], "481", strconv.Itoa(i)).status })
		}
		wg.Wait()
		counts := map[int]int{}
		for _, status := range statuses {
			counts[status]++
		}
		assert.Equal(t, map[int]int{http.StatusOK: 1, http.StatusConflict: 11}, counts)
		awaitRelay(t, d)
		assert.Equal(t, []Charge{chargeOf481}, payments.list())
	})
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
	require.Equal(t, http.StatusOK, post(t, url, "481", "k").status)
	awaitRelay(t, d)
	assert.Len(t, calls, 2)
	assert.Equal(t, []Charge{chargeOf481}, payments.list())
}

func TestReceiptFollowsAfterItsDelay(t *testing.T) {
	t.Parallel()
	d, payments := testdb.New(t, testdb.SQLite), &provider{}
	url, _ := start(t, d, payments)
	began := time.Now()
	require.Equal(t, http.StatusOK, post(t, url, "481", "k").status)
	require.Eventually(t, func() bool {
		return strings.Contains(send(t, http.MethodGet, url+"/provider/receipts", "").body, "481")
	}, 30*time.Second, 20*time.Millisecond)
	assert.GreaterOrEqual(t, time.Since(began), receiptDelay)
	assert.Equal(t, []Charge{chargeOf481}, payments.list())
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

func TestFailureLeavesDraft(t *testing.T) {
	t.Parallel()
	db, recorder := testdb.New(t, testdb.SQLite).Open(t), applocktest.NewRecorder(t)
	require.NoError(t, db.Use(applock.New(recorder)))
	require.NoError(t, prepare(db))

	recorder.FailNext("invoice:481", applock.ErrTimeout)
	_, err := finalize(db, demoTenant, 481)
	require.ErrorIs(t, err, applock.ErrTimeout)

	require.NoError(t, db.Migrator().DropTable(string(outboxTable)))
	_, err = finalize(db, demoTenant, 481)
	require.ErrorContains(t, err, string(outboxTable))

	var invoice Invoice
	require.NoError(t, db.First(&invoice, 481).Error)
	assert.Equal(t, "draft", invoice.Status)
}

// An example is inside applock's module, and must still count as a caller.
func TestWarningNamesThisExample(t *testing.T) {
	t.Parallel()
	var log strings.Builder
	observer, err := slogapplock.New(slogapplock.Config{Logger: slog.New(slog.NewTextHandler(&log, nil)), SlowWait: time.Nanosecond})
	require.NoError(t, err)
	db := testdb.New(t, testdb.SQLite).Open(t)
	require.NoError(t, db.Use(applock.New(applock.Observe(observer))))
	require.NoError(t, prepare(db))
	_, err = finalize(db, demoTenant, 481)
	require.NoError(t, err)
	assert.Regexp(t, `caller=\S*examples/billing/billing\.go:\d+ resource=invoice:481`, log.String())
}
