package outbox

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gorm-applock/applock/internal/sqltable"
)

// With few keys there is little to batch, and each message would cost a scan, a claim and a read.
// So the relay reads ahead the messages that follow a head. They stay unclaimed: the statement
// that records a message as delivered also claims the next, which keeps the order.

// fewKeys is the most keys of one claim for which the relay reads ahead.
const fewKeys = 8

// readAhead finds the followers of the heads among msgs, and keeps at most batchSize in all.
func (d *dispatcher) readAhead(ctx context.Context, msgs []leased) error {
	heads := slices.DeleteFunc(msgs, func(m leased) bool { return m.Key == "" })
	room := batchSize
	for _, followers := range d.followers {
		room -= len(followers)
	}
	if len(heads) > fewKeys || room < len(heads) {
		return nil
	}
	for _, m := range heads {
		followers, err := d.store.findFollowers(ctx, m, room/len(heads))
		if err != nil {
			return err
		}
		if len(followers) > 0 {
			d.followers[m.seq] = followers
		}
	}
	return nil
}

// claimFollowers records those of the delivered messages that have followers, and queues the
// first follower of each. What it does not record stays in d.finished.
func (d *dispatcher) claimFollowers(ctx context.Context) error {
	var done, next []leased
	token, since := rand.Int64(), time.Now()
	for _, o := range d.finished {
		if followers := d.followers[o.seq]; len(followers) > 0 && !o.skipped && o.err == nil && !d.held[followers[0].seq] {
			m := followers[0]
			m.token, m.since = token, since
			done, next = append(done, o.leased), append(next, m)
		}
	}
	if len(done) == 0 {
		return nil
	}
	all, err := d.store.markDeliveredAndClaim(ctx, done, next, d.lease)
	for i, m := range done {
		rest := d.followers[m.seq][1:]
		delete(d.followers, m.seq)
		if !all {
			// Something was locked, canceled or taken over, or the answer was lost. Give back what may be ours.
			d.held[next[i].seq] = true
			d.finished = append(d.finished, outcome{leased: next[i], skipped: true})
			continue
		}
		if delete(d.held, m.seq); len(rest) > 0 {
			d.followers[next[i].seq] = rest
		}
	}
	if all {
		d.dropRecorded()
		d.enqueue(ctx, d.queue, next)
	}
	return err
}

// findFollowers returns up to limit messages that come right after head, and are due.
func (s *store) findFollowers(ctx context.Context, head leased, limit int) ([]leased, error) {
	type row struct {
		leased
		due bool
	}
	// With msg_key = ? PostgreSQL could get the order from the primary key, and read every row.
	const ofKey = " WHERE delivered_at = 0 AND msg_key BETWEEN ? AND ?"
	key := []byte(head.Key)
	rows, err := sqltable.Select(ctx, s.Conn, func(r *row) []any { return append(r.fields(), &r.due) },
		s.read+"SELECT "+leasedColumns+", CASE WHEN "+claimable+" THEN 1 ELSE 0 END FROM {table} m"+s.byKey+s.committed+
			ofKey+" ORDER BY msg_key, seq"+s.limit, key, key, limit+1)
	if len(rows) < 2 || rows[0].seq != head.seq {
		return nil, err
	}
	run := []leased{head}
	for len(run) < len(rows) && rows[len(run)].due {
		run = append(run, rows[len(run)].leased)
	}
	// A read that skips locked rows may have left a gap. All that precedes its rows is in the index by now.
	for _, hint := range s.skipped {
		all, err := s.findSeqs(ctx, s.read+"SELECT seq FROM {table}"+hint+ofKey+" AND seq <= ? ORDER BY msg_key, seq", key, key, run[len(run)-1].seq)
		same := 0
		for same < min(len(run), len(all)) && run[same].seq == all[same] {
			same++
		}
		if same == 0 {
			return nil, err
		}
		run = run[:same]
	}
	return run[1:], nil
}

// markDeliveredAndClaim records done and leases next, which share a token, in one statement. Unless
// it reports that it did all of that, none of next may be delivered.
func (s *store) markDeliveredAndClaim(ctx context.Context, done, next []leased, d time.Duration) (all bool, _ error) {
	allAmong, allSeqs := s.among(seqsOf(slices.Concat(done, next)))
	nextAmong, nextSeqs := s.among(seqsOf(next))
	isDone, doneArgs := s.stillLeased(done)
	// MySQL assigns from left to right, so lease is last. NULLIF gives PostgreSQL the token's type.
	const set = "delivered_at = CASE WHEN lease IS NULL THEN 0 ELSE {now} END, due_at = CASE WHEN lease IS NULL THEN {now} + ? END, " +
		"lease = CASE WHEN lease IS NULL THEN ? ELSE NULLIF(lease, lease) END"
	where := fmt.Sprintf("seq %s AND (%s OR seq %s AND "+claimable+")", allAmong, isDone, nextAmong)
	n, err := s.changeUnlocked(ctx, set, []any{d.Milliseconds(), next[0].token}, where, slices.Concat(allSeqs, doneArgs, nextSeqs))
	return err == nil && n == int64(len(done)+len(next)), err
}
