package acquire

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/queue"
)

// slotServer grants the first free candidate. Its clients run on synctest's clock.
type slotServer struct {
	slots int
	held  sync.Map
}

func newProcess() *Pool {
	q := queue.New(func(m lock.Mode) lock.Mode { return m }, false)
	return &Pool{Engine: silent{}, queues: [2]*queue.Queue{q, q}}
}

const oneWay = 500 * time.Microsecond

// hold keeps a slot for d, and returns its name and the time that it waited.
func (s *slotServer) hold(ctx context.Context, p *Pool, timeout, d time.Duration) (slot string, waited time.Duration, _ error) {
	options := Options{Semaphore: Semaphore{Name: "export", Slots: s.slots}, NewError: func(r Refusal) error { return r.Err }}
	a := &Attempt{
		Request: Request{Options: options, Locks: []lock.Lock{{Key: lock.Key{Name: "export"}}}},
		Route:   Route{Pool: p},
		Budget:  NewBudget(ctx, timeout),
	}
	h := NewHolder(a, func() bool { return false })
	defer h.End()
	result, err := h.Admit(a, func(candidates []lock.Lock) (engine.Answer, error) {
		time.Sleep(oneWay)
		defer time.Sleep(oneWay)
		for _, c := range candidates {
			if _, taken := s.held.LoadOrStore(c.Key, true); !taken {
				return engine.Answer{Code: engine.Granted, Taken: []lock.Lock{c}}, nil
			}
		}
		return engine.Answer{Code: engine.TimedOut}, nil
	}, func(bool) {})
	if err != nil {
		return "", 0, err
	}
	h.Add(a, result.Taken)
	waited = a.Spent()
	time.Sleep(d + oneWay)
	s.held.Delete(result.Taken[0].Key)
	time.Sleep(oneWay)
	return result.Taken[0].Name, waited, nil
}

// grants counts what each of some busy processes is granted. Each starts after the one before.
func (s *slotServer) grants(t *testing.T, processes, workers int, hold, period time.Duration) []float64 {
	ctx, cancel := context.WithTimeout(t.Context(), period)
	defer cancel()
	counts := make([]atomic.Int64, processes)
	var all sync.WaitGroup
	for i := range processes {
		p := newProcess()
		for worker := range workers {
			random := rand.New(rand.NewPCG(uint64(i), uint64(worker)))
			all.Go(func() {
				for ctx.Err() == nil {
					if _, _, err := s.hold(ctx, p, lock.Forever, hold+time.Duration(random.Int64N(int64(hold/10)))); err == nil {
						counts[i].Add(1)
					}
				}
			})
		}
		time.Sleep(10 * oneWay)
	}
	all.Wait()
	grants := make([]float64, processes)
	for i := range counts {
		grants[i] = float64(counts[i].Load())
	}
	return grants
}

func TestBusyProcessesShareSlots(t *testing.T) {
	for _, c := range []struct {
		slots, workers int
		hold           time.Duration
	}{{2, 4, 5 * time.Millisecond}, {2, 2, 50 * time.Millisecond}, {2, 4, 50 * time.Millisecond}, {5, 8, 50 * time.Millisecond}, {2, 4, time.Second}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, period := &slotServer{slots: c.slots}, 20*max(c.hold, queue.MaxSlotUse)
				most := float64(c.slots) * float64(period) / float64(c.hold+c.hold/20+4*oneWay)
				assert.Greater(t, s.grants(t, 1, c.workers, c.hold, period)[0], 0.88*most)
				both := s.grants(t, 2, c.workers, c.hold, period)
				assert.Greater(t, both[0]+both[1], 0.88*most)
				assert.Greater(t, slices.Min(both), (both[0]+both[1])/3)
			})
		})
	}
}

func TestRestingSlotFailsNobody(t *testing.T) {
	const roundTrip = 2 * oneWay
	for name, c := range map[string]struct {
		timeout, deadline time.Duration
		otherIsFree       bool
		slot              string
		waited            time.Duration
	}{
		"another slot is free": {time.Minute, time.Hour, true, "export:%slot2", roundTrip},
		"time to wait":         {time.Minute, time.Hour, false, "export", queue.SlotRest + roundTrip},
		"a try":                {0, time.Hour, false, "export", roundTrip},
		"a short timeout":      {queue.SlotRest, time.Hour, false, "export", roundTrip},
		"a near deadline":      {lock.Forever, queue.SlotRest, false, "export", roundTrip},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, p := &slotServer{slots: 2}, newProcess()
				if !c.otherIsFree {
					s.held.Store(lock.Key{Name: "export"}.Slot(2), true)
				}
				_, _, err := s.hold(t.Context(), p, 0, queue.MaxSlotUse)
				require.NoError(t, err)
				ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
				defer cancel()
				slot, waited, err := s.hold(ctx, p, c.timeout, 0)
				require.NoError(t, err)
				assert.Equal(t, c.slot, slot)
				assert.Equal(t, c.waited, waited)
			})
		})
	}
}
