package acquire

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/queue"
)

// silent is an engine that answers with a zero value.
type silent struct{ engine.Engine }

func (silent) Acquire(context.Context, engine.Conn, engine.Request) (answer engine.Answer, _ error) {
	return answer, nil
}

func TestZeroAnswerIsARefusal(t *testing.T) {
	a := &Attempt{
		Request: Request{Options: Options{NewError: func(r Refusal) error { return r.Err }}, Locks: []lock.Lock{{Key: lock.Key{Name: "a"}}}},
		Route:   Route{Pool: &Pool{Engine: silent{}, queues: [2]*queue.Queue{queue.New(func(m lock.Mode) lock.Mode { return m }, false)}}},
		Budget:  NewBudget(t.Context(), time.Minute),
	}
	h, undone := NewHolder(a, func() bool { return true }), false
	defer h.End()
	_, err := h.Admit(a, func(locks []lock.Lock) (engine.Answer, error) {
		return h.Ask(t.Context(), a, engine.Conn{}, engine.Request{Locks: locks})
	}, func(bool) { undone = true })
	assert.ErrorIs(t, err, lock.ErrInvalid)
	assert.True(t, undone)
}

func TestServerWaitStaysInsideBothClocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		short, long, none := NewBudget(ctx, 3*time.Second), NewBudget(ctx, lock.Forever), NewBudget(ctx, 0)
		time.Sleep(time.Second)
		assert.Equal(t, []time.Duration{2 * time.Second, 9*time.Second - deadlineMargin, 0}, []time.Duration{short.ServerWait(), long.ServerWait(), none.ServerWait()})
		assert.False(t, long.endedByDeadline())
		time.Sleep(long.ServerWait())
		assert.Equal(t, []bool{false, true, false}, []bool{short.endedByDeadline(), long.endedByDeadline(), none.endedByDeadline()})
	})
}
