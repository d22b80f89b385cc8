package soak_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"
)

// place is where a connection ends.
type place struct{ Session, Port int64 }

// placeColumns select a place, by dialect.
var placeColumns = map[string]string{
	"postgres": "pg_backend_pid() AS session, inet_server_port() AS port",
	"mysql":    "CONNECTION_ID() AS session, @@port AS port",
}

func placeOf(tx *gorm.DB) (p place, err error) {
	err = tx.Raw("SELECT " + placeColumns[tx.Name()]).Scan(&p).Error
	return p, err
}

var errOldServer = errors.New("the connection is to the old server")

// markOnNewServer keeps a fenced transaction open over a pause, and then writes a mark on another
// server. held is the context of the lock, and ctx is the one to work with.
func (j *job) markOnNewServer(ctx, held context.Context) error {
	return j.worker.db.WithContext(ctx).Transaction(func(open *gorm.DB) error {
		old, err := placeOf(open)
		if err == nil {
			err = j.worker.fence(open)
		}
		if err == nil {
			err = j.pauseAt(beforeMove, open)
		}
		if err != nil {
			return err
		}
		// Commits that wait on the old server may have filled the pool.
		j.worker.pool.SetMaxOpenConns(0)
		defer j.worker.pool.SetMaxOpenConns(poolSize)
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		var moved, stillHeld bool
		for !moved && ctx.Err() == nil {
			j.worker.pool.SetMaxIdleConns(0) // closes the idle connections
			j.worker.pool.SetMaxIdleConns(poolSize)
			err = j.worker.db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
				if p, err := placeOf(tx); err != nil || p.Port == old.Port {
					return errors.Join(err, errOldServer)
				}
				moved, stillHeld = true, held.Err() == nil
				return j.worker.markFenced(tx, j.newMark(), nil)
			})
		}
		j.worker.emit(event{Call: j.call, Moved: moved, StillHeld: stillHeld, Error: fmt.Sprint(err)})
		return errors.Join(err, errAborted) // rolls back, as a commit on the old server would never end
	})
}
