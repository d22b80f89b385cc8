package txn

import (
	"slices"
	"sync"
	"time"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

// calls are the nested calls that are running in a transaction that travels in a context. The server
// grants each of them any name that the transaction holds, so those of different goroutines must
// exclude each other here.
type calls struct {
	mu      sync.Mutex
	running []*call
}

type call struct {
	locks []lock.Lock
	// outer is the call whose context this one has.
	outer     *call
	goroutine string
	ended     chan struct{}
}

type callKey struct{}

// start waits until no call that this one is not inside has one of its names.
func (cs *calls) start(a *acquire.Attempt, locks []lock.Lock) (*call, error) {
	c := &call{locks: locks, goroutine: txstate.GoroutineID(), ended: make(chan struct{})}
	c.outer, _ = a.Ctx.Value(callKey{}).(*call)
	var timeout <-chan time.Time
	if left := a.Left(); left != lock.Forever {
		timeout = time.After(left)
	}
	for {
		rival := cs.addUnlessBlocked(c)
		if rival == nil {
			return c, nil
		}
		select {
		case <-rival.ended:
			continue
		case <-timeout:
		case <-a.Ctx.Done():
		}
		return nil, a.Refusal(acquire.StageQueue, engine.Answer{Code: engine.TimedOut})
	}
}

func (cs *calls) addUnlessBlocked(c *call) (rival *call) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if i := slices.IndexFunc(cs.running, c.conflictsWith); i >= 0 {
		return cs.running[i]
	}
	cs.running = append(cs.running, c)
	return nil
}

func (cs *calls) end(c *call) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.running = slices.DeleteFunc(cs.running, func(other *call) bool { return other == c })
	close(c.ended)
}

func (c *call) conflictsWith(other *call) bool {
	for inside := c; inside != nil; inside = inside.outer {
		if inside == other || c.goroutine == other.goroutine {
			return false
		}
	}
	modes := make(map[lock.Key]lock.Mode, len(other.locks))
	for _, l := range other.locks {
		modes[l.Key] = l.Mode
	}
	return slices.ContainsFunc(c.locks, func(l lock.Lock) bool {
		mode, held := modes[l.Key]
		return held && !mode.Compatible(l.Mode)
	})
}
