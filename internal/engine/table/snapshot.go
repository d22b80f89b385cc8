package table

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// When a server of the MySQL dialect starts a transaction's snapshot. Until that is known, it is taken to be at BEGIN.
const (
	atFirstRead = iota + 1
	atBegin
)

// Connect uses a pool's first connection to learn about the server, while that has no transaction.
func (e *Engine) Connect(ctx context.Context, db *sql.DB) (*sql.Conn, error) {
	conn, err := e.Engine.Connect(ctx, db)
	if err == nil && e.mustProbe() {
		e.probe(ctx, conn)
	}
	return conn, err
}

func (e *Engine) mustProbe() bool {
	return e.Traits().FirstReadFixesSnapshot && e.snapshots.Load() == 0
}

// spare returns a connection of the pool if one is free now, or else nil.
func (e *Engine) spare(ctx context.Context) *sql.Conn {
	if e.db == nil {
		return nil
	} else if stats := e.db.Stats(); stats.MaxOpenConnections > 0 && stats.InUse >= stats.MaxOpenConnections {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	conn, _ := e.db.Conn(ctx)
	return conn
}

// probe looks whether a transaction sees a row that is committed between its BEGIN and its first read. A
// failure teaches nothing, and the request that follows reports it.
func (e *Engine) probe(ctx context.Context, reader *sql.Conn) {
	select {
	case e.probing <- struct{}{}:
		defer func() { <-e.probing }()
	case <-ctx.Done():
		return
	}
	if !e.mustProbe() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second) // as its end costs the connection
	defer cancel()
	if e.checkTable(ctx, &sqltable.Conn{Table: e.table, Pool: reader}) != nil {
		return
	}
	spare := e.spare(ctx)
	if spare == nil {
		return
	}
	defer func() { _ = spare.Close() }()
	tx, err := gormx.Begin(context.WithoutCancel(ctx), reader, &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
	if err != nil {
		return
	}
	defer func() { _ = tx.Rollback() }()
	writer, id := &sqltable.Conn{Table: e.table, Pool: spare}, ID(lock.Key{Name: rand.Text()})
	if _, err := writer.Exec(ctx, "INSERT INTO {table} (id) VALUES ('"+id+"')"); err != nil {
		return
	}
	seen, err := sqltable.Column[int](ctx, &sqltable.Conn{Table: e.table, Pool: tx}, "SELECT 1 FROM {table} WHERE id = '"+id+"'")
	if err == nil && len(seen) > 0 {
		e.snapshots.Store(atFirstRead)
	} else if err == nil {
		e.snapshots.Store(atBegin)
	}
	_, _ = writer.Exec(ctx, "DELETE FROM {table} WHERE id = '"+id+"'")
}

// noteRead has a transaction's later reads made current, where a read of the table starts its snapshot.
func (e *Engine) noteRead(c engine.Conn) {
	if c.Tx != nil && e.Traits().FirstReadFixesSnapshot {
		c.Tx.NoteRead()
	}
}

// readBefore returns the rows' counts of writes as the transaction's snapshot has them, if that may have
// started at BEGIN. In a transaction that cannot begin again, it has the later reads made current instead.
func (q *request) readBefore(ctx context.Context) (map[string]int64, error) {
	if q.mustProbe() && !q.Unused {
		if conn := q.spare(ctx); conn != nil {
			q.probe(ctx, conn)
			_ = conn.Close()
		}
	}
	if !q.Traits().FirstReadFixesSnapshot || q.snapshots.Load() == atFirstRead {
		return nil, nil
	}
	if err := q.c.Tx.InTurn(func() error { return q.checkTable(ctx, &sqltable.Conn{Table: q.table, Pool: q.c.Pool}) }); err != nil {
		return nil, err
	}
	if !q.Unused || q.AllowStale || q.Isolation != sql.LevelDefault && q.Isolation != sql.LevelRepeatableRead {
		q.noteRead(q.c)
		return nil, nil
	}
	return q.countWrites(ctx, q.Locks)
}

func (q *request) countWrites(ctx context.Context, locks []lock.Lock) (map[string]int64, error) {
	return q.numbers(ctx, q.c, fmt.Sprintf("SELECT id, writes FROM {table} WHERE id IN (%s) LIMIT %d", list(each(lock.Keys(locks), ID)...), len(locks)))
}

// isFresh reports whether the snapshot has all that the last holders of the rows committed. If it lacks a
// row, or has a lease, the transaction commits its rows, so that the next one can tell.
func (q *request) isFresh(ctx context.Context, before map[string]int64) (bool, error) {
	fresh := true
	if before != nil {
		after, err := q.countWrites(ctx, q.taken)
		if err != nil {
			return false, err
		}
		for _, id := range each(lock.Keys(q.taken), ID) {
			writes, existed := before[id]
			fresh, q.unproven = fresh && after[id] == writes+1, q.unproven || !existed || q.evicted
		}
	}
	if !q.unproven || q.AllowStale {
		return fresh, nil
	}
	_, err := q.run(ctx, "COMMIT")
	if err != nil && (q.outcomeOf(err) == deadlocked || q.outcomeOf(err) == stale) {
		err = nil
	}
	return false, err
}
