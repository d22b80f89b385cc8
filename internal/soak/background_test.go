package soak_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/outbox"
)

const (
	leaderName = "leader"
	// leaderInterval is the pause between the leader's writes.
	leaderInterval = 250 * time.Millisecond
)

func ownName(worker int) string { return applock.Name("worker", worker) }

// startBackground runs what a service runs beside its requests.
func (w *worker) startBackground() (stop func() error) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	var relayErr error
	running.Go(func() { relayErr = w.relay(ctx) })
	running.Go(func() { w.standForLeader(ctx) })
	running.Go(func() { w.keepOwnLock(ctx) })
	return func() error {
		cancel()
		running.Wait()
		return relayErr
	}
}

func (w *worker) relay(ctx context.Context) error {
	return outbox.NewRelay(w.db, func(_ context.Context, m outbox.Message) error {
		id, err := strconv.ParseInt(string(m.Payload), 10, 64)
		if err == nil {
			w.notify(notice{Delivered: id})
		}
		return err
	}, outbox.Lease(2*time.Second), outbox.PollInterval(500*time.Millisecond), outbox.Backoff(10*time.Millisecond, time.Second)).Run(ctx)
}

// standForLeader resigns only when a write fails, so leaders change only through faults.
func (w *worker) standForLeader(ctx context.Context) {
	errResigned := errors.New("resigned")
	for ctx.Err() == nil {
		err := applock.Lead(w.db.WithContext(ctx), leaderName, func(held context.Context) error {
			// The leader ignores a loss, so that only Fence can stop it.
			held, m := context.WithoutCancel(held), mark{Name: leaderName, Term: newTerm()}
			for ctx.Err() == nil && w.writeFenced(held, m, nil) == nil {
				time.Sleep(leaderInterval)
			}
			return errResigned
		}, w.countLosses())
		if !errors.Is(err, errResigned) && ctx.Err() == nil {
			_ = w.report(fmt.Errorf("Lead gave up: %w", err))
			return
		}
	}
}

// keepOwnLock keeps a connection with a session lock open, for the requests' locks to share.
func (w *worker) keepOwnLock(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(backoff) {
		if h, err := applock.LockSession(w.db.WithContext(ctx), ownName(w.settings.Number)); err == nil {
			select {
			case <-h.Context().Done():
			case <-ctx.Done():
			}
			_ = w.countLoss(h.Release())
		}
	}
}
