package outbox

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/sqltable"
)

const (
	// maxRecent bounds the memory of keys to look at again. Past it, another lap finds them.
	maxRecent = 1 << 16
	// maxExcept bounds the keys that a lap leaves out of its windows.
	maxExcept = 1 << 12
)

// scanner decides where a relay looks for messages.
//
// A lap goes round all the keys, a batch at a time. Between laps the relay looks only at the keys
// for which it has just delivered, which costs the same however long their backlogs are.
type scanner struct {
	// cursor is the key that this lap has reached, or nil between laps.
	cursor []byte
	// lapWanted is set if something may be due that only a new lap would find.
	lapWanted bool
	// lapEnd is when the last lap ended, and lapCost how long its queries took.
	lapEnd  time.Time
	lapCost time.Duration
	// recent are delivered messages whose keys may have a new head.
	recent []position
	// A windowed dialect needs a round trip to get past each long backlog. So its lap starts with
	// the keys that were recent, which are in first, and then leaves them out, sorted in except.
	first       []position
	except      []string
	moreUnkeyed bool
}

// position is a message's place in the order.
type position struct {
	key string
	seq int64
}

// untilLap is how long the next lap can wait. A busy relay spaces its laps so that they take a
// small part of its time, but by no more than four polls.
func (d *dispatcher) untilLap() time.Duration {
	gap := d.poll
	switch busy := len(d.recent)+len(d.followers) > 0; {
	case d.cursor != nil || d.lapEnd.IsZero() || (d.lapWanted && !busy):
		return 0
	case d.lapWanted:
		gap = min(gap, 4*d.lapCost)
	case busy:
		gap = max(gap, 4*min(gap, 4*d.lapCost))
	}
	return max(gap-time.Since(d.lapEnd), 0)
}

// untilScan is how long it is until scan has something to do.
func (d *dispatcher) untilScan() time.Duration {
	if len(d.recent) > 0 || d.moreUnkeyed {
		return 0
	}
	return d.untilLap()
}

// noteDelivered has m's key looked at again.
func (s *scanner) noteDelivered(m leased) {
	switch {
	case m.Key == "":
	case len(s.recent) < maxRecent:
		s.recent = append(s.recent, position{m.Key, m.seq})
	default:
		s.lapWanted = true
	}
}

// scan returns the next messages that look due.
func (d *dispatcher) scan(ctx context.Context) (seqs []int64, err error) {
	inLap := d.untilLap() == 0
	if inLap && d.cursor == nil {
		d.startLap()
	}
	if inLap {
		defer func(began time.Time) { d.lapEnd, d.lapCost = time.Now(), d.lapCost+time.Since(began) }(time.Now())
		more, err := d.store.endDelays(ctx)
		if err != nil {
			return nil, err
		}
		d.lapWanted = d.lapWanted || more
	}
	// A handler that overran its lease must not be given its message again.
	known := func(seq int64) bool { return d.held[seq] || d.isSuspect(seq) }
	if inLap || d.moreUnkeyed {
		if seqs, err = d.store.findSeqs(ctx, d.store.unkeyed, batchSize+len(d.held)+len(d.suspects)); err != nil {
			return nil, err
		}
		seqs = slices.DeleteFunc(seqs, known)
		seqs, d.moreUnkeyed = seqs[:min(len(seqs), batchSize)], len(seqs) >= batchSize
	}
	var heads []int64
	switch {
	case len(d.first) > 0:
		heads, err = d.takeNextHeads(ctx, &d.first)
	case inLap:
		heads, err = d.continueLap(ctx)
	case len(d.recent) > 0:
		heads, err = d.takeNextHeads(ctx, &d.recent)
	}
	return append(seqs, slices.DeleteFunc(heads, known)...), err
}

func (d *dispatcher) startLap() {
	d.first, d.except = nil, nil
	if d.store.windowed && len(d.recent) <= maxExcept {
		d.first = d.recent
		for _, p := range d.first {
			d.except = append(d.except, p.key)
		}
		slices.Sort(d.except)
	}
	d.cursor, d.lapWanted, d.lapCost, d.recent = []byte{}, false, 0, nil
}

// takeNextHeads removes a batch from delivered, and returns the heads of its keys.
func (d *dispatcher) takeNextHeads(ctx context.Context, delivered *[]position) ([]int64, error) {
	seqs := make([]int64, min(len(*delivered), batchSize))
	for i := range seqs {
		seqs[i] = (*delivered)[i].seq
	}
	*delivered = (*delivered)[len(seqs):]
	return d.store.findNextHeads(ctx, seqs)
}

// continueLap returns the due heads of the lap's next batch of keys.
func (d *dispatcher) continueLap(ctx context.Context) (due []int64, _ error) {
	heads, err := d.store.findHeads(ctx, d.cursor, d.except)
	if err != nil {
		return nil, err
	}
	if d.cursor = nil; len(heads) == batchSize {
		d.cursor = heads[batchSize-1].key
	}
	for _, h := range heads {
		if h.due {
			due = append(due, h.seq)
		}
	}
	return due, nil
}

// head is the oldest message of a key that is neither delivered nor delayed. It is not due while
// a delayed one is older.
type head struct {
	key []byte
	seq int64
	due bool
}

// findHeads returns the heads of the next batchSize keys, or of all that are left. It may leave
// out the keys of except.
func (s *store) findHeads(ctx context.Context, after []byte, except []string) (heads []head, _ error) {
	const wide, narrow = 4096, 16
	for window := wide; ; {
		// No key has a zero, so the padding changes no comparison. It gives SQL Server one plan, and
		// keeps an empty key from being NULL.
		query, args := s.heads, []any{append(slices.Clip(after), make([]byte, maxKey-len(after))...)}
		if s.windowed {
			condition, keys := leaveOut(except, string(after))
			query, args = strings.Replace(query, "{except}", condition, 1), append(append(args, keys...), window)
		}
		args = append(args, batchSize-len(heads))
		page, err := sqltable.Select(ctx, s.Conn, func(h *head) []any { return []any{&h.key, &h.seq, &h.due} }, query, args...)
		heads = append(heads, page...)
		if !s.windowed || len(page) == 0 || len(heads) == batchSize {
			return heads, err
		}
		// Among long backlogs, a round trip for each key is quicker than reading through them.
		if after = page[len(page)-1].key; len(page) == 1 || len(page) <= window/batchSize {
			window = narrow
		} else {
			window = wide
		}
	}
}

// leaveOut returns a condition that excludes those of the sorted keys that come next. MySQL turns
// it into ranges of the index, as long as the list has under 1,000 values.
func leaveOut(sorted []string, after string) (condition string, args []any) {
	from, _ := slices.BinarySearch(sorted, after+"\x00")
	var keys [][]byte
	for _, key := range sorted[from:min(from+2*batchSize, len(sorted))] {
		keys = append(keys, []byte(key))
	}
	if len(keys) == 0 {
		return "", nil
	}
	marks, args := list(keys)
	return " AND msg_key NOT IN " + marks, args
}

// findNextHeads returns the oldest undelivered messages of the keys of the given ones.
func (s *store) findNextHeads(ctx context.Context, delivered []int64) ([]int64, error) {
	among, args := s.among(delivered)
	seqs, err := s.findSeqs(ctx, s.nextHeads(among), args...)
	slices.Sort(seqs)
	return slices.DeleteFunc(slices.Compact(seqs), func(seq int64) bool { return seq == 0 }), err
}

// endDelays shows the laps a batch of the messages whose delay is over, and reports whether
// there may be more.
func (s *store) endDelays(ctx context.Context) (more bool, _ error) {
	if !s.hasDelays {
		return false, nil
	}
	seqs, err := s.findSeqs(ctx, s.read+"SELECT seq FROM {table}"+s.committed+" WHERE not_before > 0 AND not_before <= {now} ORDER BY not_before"+s.limit, maxClaim)
	if len(seqs) == 0 || err != nil {
		return false, err
	}
	among, args := s.among(seqs)
	n, err := s.changeUnlocked(ctx, "not_before = 0", nil, "seq "+among, args)
	return n > 0, err
}
