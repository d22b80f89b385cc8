package txstate

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
)

// fakeTx is a transaction that lists what it is sent.
type fakeTx struct {
	gorm.Tx
	sent []string
	fail error
}

func (f *fakeTx) Rollback() error {
	f.sent = append(f.sent, "ROLLBACK")
	return nil
}

func (f *fakeTx) ExecContext(_ context.Context, query string, _ ...any) (sql.Result, error) {
	f.sent = append(f.sent, query)
	return nil, f.fail
}

// fakeHolder is a holder whose server has rolled back after any failure but errHarmless.
type fakeHolder struct {
	Holder
	asked []error
	ended int
}

var errHarmless, errFatal = errors.New("harmless"), errors.New("fatal")

func (h *fakeHolder) End() { h.ended++ }

func (h *fakeHolder) CheckOpen(_ gorm.ConnPool, failure error) error {
	h.asked = append(h.asked, failure)
	if errors.Is(failure, errHarmless) {
		return nil
	}
	return ErrEndedByServer
}

func (*fakeHolder) CurrentReads(_ gorm.ConnPool, _ sql.IsolationLevel, onlyWrote bool) (func(string) string, error) {
	if onlyWrote {
		return nil, nil
	}
	return strings.ToUpper, nil
}

func held(t *testing.T) (*Record, *fakeTx, *fakeHolder) {
	tx, h := &fakeTx{}, &fakeHolder{}
	r := Begun(tx, nil, false, sql.LevelDefault, h, Rules{RollsBackUnseen: true})
	t.Cleanup(func() { r.Ended(false, nil) })
	return r, tx, h
}

func TestRecordIsListedWhileItIsUsedOrHeld(t *testing.T) {
	tx, h := &fakeTx{}, &fakeHolder{}
	first, second := Use(nil, tx), Use(nil, &gorm.PreparedStmtTX{Tx: tx})
	require.Same(t, first.Record, second.Record)
	assert.Equal(t, Caller, first.BegunBy())
	first.Done()
	second.Done()
	require.Nil(t, Of(tx))

	ref := Use(nil, tx)
	for _, candidate := range []Holder{h, &fakeHolder{}} {
		holder, err := ref.Hold(candidate, Rules{})
		require.NoError(t, err)
		assert.Same(t, h, holder)
	}
	ref.Done()
	require.Same(t, ref.Record, Of(tx))
	ref.Ended(true, nil)
	assert.Nil(t, Of(tx))
	assert.Equal(t, 1, h.ended)
	_, err := ref.Hold(h, Rules{})
	assert.ErrorIs(t, err, sql.ErrTxDone)
}

func TestServerIsAskedOnceAfterEachFailure(t *testing.T) {
	r, tx, h := held(t)
	for _, tx.fail = range []error{errHarmless, nil, nil, errFatal} {
		_, err := r.own.ExecContext(t.Context(), "write")
		require.Equal(t, tx.fail, err)
	}
	_, err := r.own.ExecContext(t.Context(), "never")
	assert.ErrorIs(t, err, ErrEndedByServer)
	assert.ErrorIs(t, r.Verify(), ErrEndedByServer)
	assert.Equal(t, []error{errHarmless, errFatal}, h.asked)
	assert.Equal(t, []string{"write", "write", "write", "write", "ROLLBACK"}, tx.sent)
}

func TestFailureBeforeTheFirstLockIsKeptOnlyIfItMayRollBack(t *testing.T) {
	r := (&Record{mayRollBack: func(err error) bool { return errors.Is(err, errFatal) }}).init(&fakeTx{})
	r.noteRows(func() error { return errFatal })
	r.noteRows(func() error { return nil })
	r.NoteError(errHarmless)
	assert.Equal(t, errFatal, r.takeFailure())
	assert.NoError(t, r.takeFailure())
}

func TestReadsAreRewrittenOnlyAfterALockThatFollowsOne(t *testing.T) {
	for script, want := range map[string]string{
		"lock|select|select":        "select|select",
		"select|lock|update|select": "select|update|SELECT",
		"update|lock|select":        "update|select",
		"lock|select|lock|call":     "select|CALL",
		"undone|lock|select":        "select",
		"update|undone|lock|select": "update|SELECT",
		"savepoint s|lock|select":   "savepoint s|select",
	} {
		r, tx, _ := held(t)
		for step := range strings.SplitSeq(script, "|") {
			switch step {
			case "lock":
				r.NoteNewLock()
			case "undone":
				r.NoteUndoneRead()
			default:
				_, err := r.own.ExecContext(t.Context(), step)
				require.NoError(t, err)
			}
		}
		assert.Equal(t, want, strings.Join(tx.sent, "|"), script)
	}
}

func TestStackTraceStillStartsWithTheGoroutinesNumber(t *testing.T) {
	other := make(chan string)
	go func() { other <- GoroutineID() }()
	own := GoroutineID()
	assert.Regexp(t, `^\d+$`, own)
	assert.NotEqual(t, own, <-other)
}
