package main

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

// Replica is one of several processes. One of them leads, and each shard belongs to one.
type Replica struct {
	DB *gorm.DB
	// Shards is how many there are, and MaxShards how many one replica may own. The others must
	// have room for those of a replica that dies.
	Shards, MaxShards int
	Interval          time.Duration
	// Step does a little of the work of "leader" or of a shard, in a fenced transaction.
	Step func(tx *gorm.DB, duty string) error
}

// Run works until ctx ends.
func (r Replica) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	var shards sync.WaitGroup
	defer shards.Wait()
	defer stop()
	shards.Go(func() { r.ownShards(ctx) })

	err := applock.Lead(r.DB.WithContext(ctx), "leader", func(ctx context.Context) error {
		r.work(ctx, "leader") // until ctx ends; after a loss, Lead waits for the name again
		return nil
	})
	if errors.Is(err, applock.ErrCanceled) {
		return nil
	}
	return err
}

// ownShards takes shards that have no owner, while it has room. Their locks share a heartbeat.
func (r Replica) ownShards(ctx context.Context) {
	var owned sync.WaitGroup
	defer owned.Wait()
	room := make(chan struct{}, r.MaxShards)
	r.repeat(ctx, func() error {
		for shard := 0; shard < r.Shards && len(room) < r.MaxShards; shard++ {
			name := applock.Name("shard", shard)
			h, ok, err := applock.TryLockSession(r.DB.WithContext(ctx), name)
			if err != nil {
				return err
			} else if !ok {
				continue // it has an owner, perhaps this replica
			}
			room <- struct{}{}
			owned.Go(func() {
				defer func() { <-room }()
				r.own(ctx, h, name)
			})
		}
		return nil
	})
}

func (r Replica) own(ctx context.Context, h *applock.Handle, name string) {
	defer context.AfterFunc(ctx, func() { _ = h.Release() })()
	r.work(h.Context(), name) // until the handle is released or lost
	if err := h.Release(); err != nil {
		slog.Warn("lost a shard", "shard", name, "err", err)
	}
}

// work runs under the session lock of ctx. Fence keeps a replica that has lost the lock, and does
// not know it yet, from committing beside its successor.
func (r Replica) work(ctx context.Context, duty string) {
	r.repeat(ctx, func() error {
		return r.DB.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
			if err := applock.Fence(tx); err != nil {
				return err
			}
			return r.Step(tx, duty)
		})
	})
}

func (r Replica) repeat(ctx context.Context, step func() error) {
	for ctx.Err() == nil {
		if err := step(); err != nil && ctx.Err() == nil {
			slog.Warn("a step failed, and will be tried again", "err", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(r.Interval):
		}
	}
}
