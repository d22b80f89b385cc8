package soak_test

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

// These tests switch one protection off in the workers, and expect the soak's checker to notice.
// Each overlap is arranged, not left to chance.

func onEachEngine(t *testing.T, name string, workers []workerSettings, test func(t *testing.T, c *cluster)) {
	for i := range workers {
		workers[i].Patient = true
	}
	for _, engine := range engines {
		t.Run(string(engine)+"/"+name, func(t *testing.T) {
			t.Parallel()
			test(t, newCluster(t, servers{db: testdb.New(t, engine), lockTable: *lockTableFlag}, workers...))
		})
	}
}

// overlap has all the requests hold their locks before any of them goes on.
func (c *cluster) overlap(requests ...request) {
	var calls []*call
	for i, r := range requests {
		r.ID, r.Pause = c.lastID.Add(1), beforeWrite
		calls = append(calls, c.start(i%len(c.nodes), r))
		require.True(c.t, calls[i].awaitPause(), calls[i].paused.Error)
	}
	for _, call := range calls {
		call.signal(resume)
		result := call.wait()
		require.Equal(c.t, acknowledged, result.Outcome, result.Error)
	}
}

func (c *cluster) requireViolations(want ...error) {
	found := errors.Join(c.finish().check()...)
	for _, violation := range want {
		require.ErrorIs(c.t, found, violation)
	}
}

// Each worker gets a lock namespace of its own, so no lock excludes anybody.
func TestCheckFailsWithoutLocking(t *testing.T) {
	for _, p := range transferPaths {
		onEachEngine(t, string(p), []workerSettings{{Principal: "one"}, {Principal: "two"}}, func(_ *testing.T, c *cluster) {
			c.overlap(request{Path: p, Transfer: transfer{From: 1, To: 2, Spare: 4, Amount: 10}},
				request{Path: p, Transfer: transfer{From: 1, To: 3, Spare: 4, Amount: 20}})
			c.requireViolations(errNotLinearizable, errMoney)
		})
	}
}

// The workers leave out the call of Fence, and meet the soak's own faults.
func TestCheckFailsWithoutFencing(t *testing.T) {
	for _, f := range commonFaults {
		if !strings.Contains(f.name, "takeover") {
			continue
		}
		onEachEngine(t, f.name, []workerSettings{{NoFence: true}, {NoFence: true}}, func(_ *testing.T, c *cluster) {
			c.inject(f, rand.New(rand.NewPCG(*seedFlag, 0)))
			c.requireViolations(errOverlap)
			if strings.HasSuffix(f.name, "after-fence") {
				require.ErrorIs(c.t, errors.Join(c.history.check()...), errMissedWrite)
			}
		})
	}
}

func TestCheckFailsWithoutFencingAfterPromotion(t *testing.T) {
	for _, engine := range engines {
		t.Run(string(engine), func(t *testing.T) {
			t.Parallel()
			unfenced := workerSettings{NoFence: true, Patient: true}
			c := newCluster(t, newPair(t, engine, false), unfenced, unfenced)
			c.inject(promotion, rand.New(rand.NewPCG(*seedFlag, 0)))
			c.requireViolations(errOverlap)
		})
	}
}

// The workers ask for a semaphore of 100 slots.
func TestCheckFailsWithoutSlotLimit(t *testing.T) {
	for name, paths := range map[string][slotCount + 1]path{
		"transactions": {viaTransactionSlot, viaTransactionSlot, viaTransactionSlot},
		"sessions":     {viaSessionSlot, viaSessionSlot, viaSessionSlot},
		"both":         {viaSessionSlot, viaTransactionSlot, viaSessionSlot},
	} {
		onEachEngine(t, name, []workerSettings{{NoSlotLimit: true}, {NoSlotLimit: true}}, func(_ *testing.T, c *cluster) {
			var requests []request
			for _, p := range paths {
				requests = append(requests, request{Path: p, Hold: hold{Name: semaphoreName}})
			}
			c.overlap(requests...)
			c.requireViolations(errTooManyHolders)
		})
	}
}
