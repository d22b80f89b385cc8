package outbox

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/sqltable"
)

// A message whose lease ended without a result may have killed its relay, or may only have been
// in the same batch. So a relay takes such suspects over one at a time, under a negative token.
// Only a lease with such a token counts as a failed attempt when it ends without a result. The
// last attempt runs with no other delivery beside it, so that no other message causes its failure.

var errNoResult = errors.New("its lease ended without a result: the relay died, lost the database, or the handler did not return")

// takeovers is a relay's work on suspects.
type takeovers struct {
	// suspects have no content yet, and their token is that of the lease that ended.
	suspects []leased
	// retried is the seq of the last suspect that was claimed, and alone says that it was its last attempt.
	retried int64
	alone   bool
}

func (t *takeovers) isSuspect(seq int64) bool {
	return slices.ContainsFunc(t.suspects, func(m leased) bool { return m.seq == seq })
}

// retrying reports whether a suspect is queued or being delivered. Its outcome can stay held for much
// longer, if its row is locked.
func (d *dispatcher) retrying() bool {
	return d.held[d.retried] && !slices.ContainsFunc(d.finished, func(o outcome) bool { return o.seq == d.retried })
}

// exclusive reports whether a suspect's last attempt is running, or waits for the other deliveries to end.
func (d *dispatcher) exclusive() bool {
	if d.retrying() {
		return d.alone
	}
	return len(d.suspects) > 0 && d.suspects[0].failures()+1 >= d.maxAttempts
}

// retryFinished reports whether the newest outcome lets the next suspect start.
func (d *dispatcher) retryFinished() bool {
	return len(d.suspects) > 0 && d.finished[len(d.finished)-1].seq == d.retried
}

// failures is a suspect's number of failed attempts, with that of the lease that ended.
func (m leased) failures() int {
	if m.token < 0 {
		return m.attempts + 1
	}
	return m.attempts
}

// takeOver claims the next suspect, unless one is being retried.
func (d *dispatcher) takeOver(ctx context.Context) error {
	for len(d.suspects) > 0 && !d.retrying() {
		m := d.suspects[0]
		last := m.failures()+1 >= d.maxAttempts
		switch {
		case m.token < 0 && m.failures() >= d.maxAttempts:
			// If its row is locked, a later poll finds it again.
			if _, err := d.recordFailure(ctx, outcome{leased: m, verdict: verdict{err: errNoResult}}); err != nil {
				return err
			}
		case last && d.unfinished() > 0:
			return nil
		default:
			msgs, err := d.store.takeOver(ctx, m, d.lease)
			if err != nil {
				return err
			}
			if len(msgs) > 0 {
				d.reportTakeover(ctx, m)
				d.retried, d.alone = m.seq, last
				d.enqueue(ctx, d.urgent, msgs)
			}
		}
		d.suspects = d.suspects[1:]
	}
	return nil
}

func (d *dispatcher) reportTakeover(ctx context.Context, m leased) {
	if m.token < 0 {
		d.report(ctx, fmt.Errorf("message %s: attempt %d of %d: %w", m.ID, m.failures(), d.maxAttempts, errNoResult))
	}
}

// findSuspects returns those of the candidates whose lease has ended without a result.
func (s *store) findSuspects(ctx context.Context, candidates []int64) ([]leased, error) {
	among, seqs := s.among(candidates)
	return sqltable.Select(ctx, s.Conn, func(m *leased) []any { return []any{&m.seq, &m.ID, &m.token, &m.attempts} },
		s.read+"SELECT seq, id, lease, attempts FROM {table}"+s.committed+" WHERE seq "+among+" AND lease IS NOT NULL AND due_at <= {now} ORDER BY seq", seqs...)
}

// takeOver claims a suspect, unless another relay has done so.
func (s *store) takeOver(ctx context.Context, m leased, d time.Duration) ([]leased, error) {
	token, since := -1-rand.Int64(), time.Now()
	set := "lease = ?, due_at = {now} + ?"
	if m.token < 0 {
		set += ", attempts = attempts + 1, last_error = '" + errNoResult.Error() + "'"
	}
	n, err := s.changeUnlocked(ctx, set, []any{token, d.Milliseconds()}, "seq = ? AND lease = ?", []any{m.seq, m.token})
	if n == 0 || err != nil {
		return nil, err
	}
	return s.readLeased(ctx, []int64{m.seq}, token, since)
}
