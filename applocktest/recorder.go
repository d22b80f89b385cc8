package applocktest

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/gorm-applock/applock"
)

// option keeps the embedded field out of the API.
type option = applock.Option

// Recorder is an [applock.Option] that records lock requests and fails chosen ones. Give it to
// [applock.New] or to one call; given to both, it sees each request twice. Make one with
// [NewRecorder]. It is safe for concurrent use.
type Recorder struct {
	option
	tb testing.TB

	mu       sync.Mutex
	requests [][]applock.Claim
	failures []failure
}

type failure struct {
	resource string
	err      error
}

// NewRecorder returns a [Recorder] for one test. Pass it as an option to [applock.New] or to a
// call.
func NewRecorder(tb testing.TB) *Recorder {
	r := &Recorder{tb: tb}
	r.option = applock.Intercept(r.intercept)
	tb.Cleanup(r.reportUnused)
	return r
}

// Requests returns the requests so far, oldest first, failed ones and retries included. Each has
// its names in the order that they are taken, with the modes that were asked for.
func (r *Recorder) Requests() [][]applock.Claim {
	r.mu.Lock()
	defer r.mu.Unlock()
	requests := slices.Clone(r.requests)
	for i := range requests {
		requests[i] = slices.Clone(requests[i])
	}
	return requests
}

// FailNext makes the next request that includes resource fail, before it reaches the database,
// with an [*applock.Error] that matches err. Calls add up: each fails one request, oldest first.
// The test fails if it ends before that request is made.
func (r *Recorder) FailNext(resource string, err error) {
	r.tb.Helper()
	if err == nil {
		r.tb.Errorf("applocktest: FailNext(%q) needs an error, such as applock.ErrTimeout", resource)
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures = append(r.failures, failure{resource, err})
}

func (r *Recorder) intercept(_ context.Context, locks []applock.Claim) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.requests = append(r.requests, slices.Clone(locks))
	for i, f := range r.failures {
		if at := slices.IndexFunc(locks, func(c applock.Claim) bool { return c.Resource == f.resource }); at >= 0 {
			r.failures = slices.Delete(r.failures, i, i+1)
			return refusal(locks[at], f.err)
		}
	}
	return nil
}

// refusal blames the chosen name. Given a bare error, the plugin would blame the request's first.
func refusal(claim applock.Claim, err error) error {
	var described *applock.Error
	if errors.As(err, &described) {
		return err
	}
	code := -999
	switch {
	case errors.Is(err, applock.ErrTimeout):
		code = -1
	case errors.Is(err, applock.ErrCanceled):
		code = -2
	case errors.Is(err, applock.ErrDeadlock):
		code = -3
	}
	return &applock.Error{Resource: claim.Resource, Mode: claim.Mode, Code: code, Stage: applock.StageServer, Err: err}
}

// reportUnused catches a misspelt name, which would leave the failure path untested.
func (r *Recorder) reportUnused() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, f := range r.failures {
		r.tb.Errorf("applocktest: no request for %q came after FailNext", f.resource)
	}
}
