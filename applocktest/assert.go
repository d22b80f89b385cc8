// Package applocktest helps an application test its use of applock, on any engine including
// SQLite: it asserts that a name is held, records lock requests, and makes them fail.
package applocktest

import (
	"testing"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// AssertHeld fails the test unless the open transaction tx holds resource, in any mode. It returns
// whether the check passed, and does not stop the test. Use opts to pass an [applock.Principal].
func AssertHeld(tb testing.TB, tx *gorm.DB, resource string, opts ...applock.Option) bool {
	tb.Helper()
	mode, ok := held(tb, tx, resource, opts)
	if ok && mode == applock.NoLock {
		tb.Errorf("applocktest: the transaction does not hold %q", resource)
		return false
	}
	return ok
}

// AssertNotHeld fails the test if the transaction tx holds resource, or is not open. It returns
// whether the check passed, and does not stop the test. Use opts to pass an [applock.Principal].
func AssertNotHeld(tb testing.TB, tx *gorm.DB, resource string, opts ...applock.Option) bool {
	tb.Helper()
	mode, ok := held(tb, tx, resource, opts)
	if ok && mode != applock.NoLock {
		tb.Errorf("applocktest: the transaction holds %q (%s)", resource, mode)
		return false
	}
	return ok
}

// held uses Errorf, not Fatalf, because locked code often runs off the test's goroutine.
func held(tb testing.TB, tx *gorm.DB, resource string, opts []applock.Option) (applock.Mode, bool) {
	tb.Helper()
	for _, opt := range opts {
		if mode, ok := opt.(applock.Mode); ok {
			tb.Errorf("applocktest: cannot assert the mode %s, as an engine may take a stronger one; see Recorder.Requests", mode)
			return applock.NoLock, false
		}
	}
	mode, err := applock.Held(tx, resource, opts...)
	if err != nil {
		tb.Errorf("applocktest: cannot tell whether %q is held: %v", resource, err)
	}
	return mode, err == nil
}
