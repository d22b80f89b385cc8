package acquire

import (
	"maps"
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Keys lists the locks that this process holds, or has asked the server for.
func (p *Pool) Keys() []lock.Key {
	keys := map[lock.Key]bool{}
	for known := range p.holders.Range {
		h := known.(*Holder)
		h.mu.Lock()
		for key := range h.grants {
			keys[key] = true
		}
		for _, l := range h.asking {
			keys[l.Key] = true
		}
		h.mu.Unlock()
	}
	return slices.Collect(maps.Keys(keys))
}

// Inspect lists this process's holders and waiters of key.
func (p *Pool) Inspect(key lock.Key) []engine.SessionInfo {
	var infos []engine.SessionInfo
	for h, open := range p.holders.Range {
		if found := h.(*Holder).inspect(key); len(found) > 0 && open.(func() bool)() {
			infos = append(infos, found...)
		}
	}
	for owner, q := range slices.Compact(slices.Clone(p.queues[:])) {
		for _, w := range q.Waiters(key) {
			infos = append(infos, engine.SessionInfo{Mode: w.Mode, Age: time.Since(w.Since), Inexact: p.oneLock(engine.Owner(owner))})
		}
	}
	return infos
}

func (h *Holder) inspect(key lock.Key) (infos []engine.SessionInfo) {
	h.mu.Lock()
	defer h.mu.Unlock()
	add := func(mode lock.Mode, granted bool, since time.Time, inexact bool) {
		infos = append(infos, engine.SessionInfo{Mode: h.Pool.Engine.Effective(mode), Granted: granted, Owner: h.owner.String(), Age: time.Since(since), Inexact: inexact})
	}
	if g, held := h.grants[key]; h.id != 0 && (held || h.Pool.oneLock(h.owner)) {
		add(g.Mode, true, h.since, !held)
	}
	if i := slices.IndexFunc(h.asking, func(l lock.Lock) bool { return l.Key == key }); i >= 0 {
		add(h.asking[i].Mode, false, h.asked, len(h.asking) > 1)
	}
	return infos
}
