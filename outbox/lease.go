package outbox

import (
	"context"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/sqltable"
)

// leased is a message that a relay has claimed.
type leased struct {
	Message
	seq      int64
	attempts int
	// added and headers are as they are stored.
	added   int64
	headers []byte
	// token is in the row until another claim replaces it. Every later write is conditional on it.
	token int64
	// since is from before the claim was sent, so the lease ends here before it does on the server.
	since time.Time
}

// leasedColumns needs the alias m for the table.
const leasedColumns = "seq, id, topic, msg_key, payload, attempts, created_at, {headers}"

func (m *leased) fields() []any {
	return []any{&m.seq, &m.ID, &m.Topic, &m.Key, &m.Payload, &m.attempts, &m.added, &m.headers}
}

func seqsOf(msgs []leased) []int64 {
	seqs := make([]int64, len(msgs))
	for i, m := range msgs {
		seqs[i] = m.seq
	}
	return seqs
}

// lease claims those of the candidates that are due, and that no relay has or has left behind.
func (s *store) lease(ctx context.Context, candidates []int64, d time.Duration) ([]leased, error) {
	token, since := rand.Int64(), time.Now()
	among, seqs := s.among(candidates)
	n, err := s.changeUnlocked(ctx, "lease = ?, due_at = {now} + ?", []any{token, d.Milliseconds()}, "seq "+among+" AND "+claimable, seqs)
	if n == 0 || err != nil {
		return nil, err
	}
	return s.readLeased(ctx, candidates, token, since)
}

// readLeased returns those of the candidates that a claim has won.
func (s *store) readLeased(ctx context.Context, candidates []int64, token int64, since time.Time) ([]leased, error) {
	among, seqs := s.among(candidates)
	return sqltable.Select(ctx, s.Conn, func(m *leased) []any {
		m.token, m.since = token, since
		return m.fields()
	}, s.read+"SELECT "+leasedColumns+" FROM {table} m"+s.bySeq+" WHERE seq "+among+" AND lease = ? ORDER BY seq", append(seqs, token)...)
}

// stillLeased is the condition for those of msgs that no other claim has taken over.
func (s *store) stillLeased(msgs []leased) (condition string, args []any) {
	var tokens []int64
	for _, m := range msgs {
		if !slices.Contains(tokens, m.token) {
			tokens = append(tokens, m.token)
		}
	}
	// A row can bear no token of the list but its own: a relay does not claim what it holds.
	seqAmong, seqArgs := s.among(seqsOf(msgs))
	tokenAmong, tokenArgs := s.among(tokens)
	return "seq " + seqAmong + " AND lease " + tokenAmong, append(seqArgs, tokenArgs...)
}

// settlement is the result of ending leases. Those that it leaves out were taken over.
type settlement struct {
	ended int64
	// locked has the seq of those to try again. A Cancel that came too late keeps such a lock.
	locked []int64
}

// settle ends the leases of msgs with the given assignments.
func (s *store) settle(ctx context.Context, msgs []leased, set string, args ...any) (result settlement, _ error) {
	for chunk := range slices.Chunk(msgs, 2*batchSize) {
		condition, conditionArgs := s.stillLeased(chunk)
		n, err := s.changeUnlocked(ctx, "lease = NULL, "+set, args, condition, conditionArgs)
		var locked []int64
		if err == nil && n < int64(len(chunk)) {
			locked, err = s.findSeqs(ctx, s.read+"SELECT seq FROM {table}"+s.uncommitted+" WHERE "+condition, conditionArgs...)
		}
		if err != nil {
			return result, err
		}
		result.ended, result.locked = result.ended+n, append(result.locked, locked...)
	}
	return result, nil
}

func (s *store) markDelivered(ctx context.Context, msgs []leased) (settlement, error) {
	return s.settle(ctx, msgs, "due_at = NULL, delivered_at = {now}")
}

// handBack lets any relay claim msgs at once, and counts no attempt. Its due_at shows Cancel that
// a handler may have seen them.
func (s *store) handBack(ctx context.Context, msgs []leased) (settlement, error) {
	return s.settle(ctx, msgs, "due_at = created_at - 1")
}

func (s *store) markFailed(ctx context.Context, m leased, cause error, delay time.Duration) (settlement, error) {
	return s.countFailure(ctx, m, cause, "due_at = {now} + ?", atLeast(delay))
}

func (s *store) markDead(ctx context.Context, m leased, cause error) (settlement, error) {
	return s.countFailure(ctx, m, cause, "due_at = NULL")
}

// atLeast is the milliseconds to add to {now} for a delay. Both are cut to a millisecond.
func atLeast(delay time.Duration) int64 { return delay.Milliseconds() + 2 }

// countFailure falls back to ASCII, since a text that the connection's character set refuses
// would stop the relay for good.
func (s *store) countFailure(ctx context.Context, m leased, cause error, set string, args ...any) (settlement, error) {
	write := func(text string) (settlement, error) {
		return s.settle(ctx, []leased{m}, set+", attempts = attempts + 1, last_error = ?", append(args, text)...)
	}
	text := storable(cause)
	result, err := write(text)
	if plain := notASCII.ReplaceAllString(text, "?"); err != nil && plain != text {
		return write(plain)
	}
	return result, err
}

var notASCII = regexp.MustCompile(`[^[:ascii:]]`)

// storable makes any error's text fit last_error, or the failure could never be recorded.
func storable(err error) string {
	const limit = 1000
	text := fmt.Sprint(err) // which, unlike err.Error(), survives a nil pointer
	return strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), limit)], "\x00", "?"), "?")
}
