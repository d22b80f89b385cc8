package table

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// floorID is the row with the greatest token that has been purged.
const floorID = "tokens"

func selectStanding(keys []lock.Key) string {
	return fmt.Sprintf("SELECT id FROM {table} WHERE id IN (%s) AND expires_at > {now} LIMIT %d", list(each(keys, LeaseID)...), len(keys))
}

// standing lists the lease rows that have not expired. It may be out of date, so it can only save a write.
func (e *Engine) standing(ctx context.Context, c engine.Conn, keys []lock.Key) ([]string, error) {
	return sqltable.Column[string](e.forStatement(ctx), e.apart(c), selectStanding(keys))
}

// Take implements engine.Leases.
func (e *Engine) Take(ctx context.Context, c engine.Conn, r engine.Request) (_ engine.Lease, answer engine.Answer, err error) {
	defer func() { answer, err = e.orReadOnly(answer, err) }()
	s := e.on(c, r.Wait)
	if err := e.checkTable(ctx, e.apart(c)); err != nil {
		return engine.Lease{}, engine.Answer{}, err
	}
	standing, err := e.standing(ctx, c, lock.Keys(r.Locks))
	if err != nil && !s.isContention(err) {
		return engine.Lease{}, engine.Answer{}, err
	}
	for i, l := range r.Locks {
		if slices.Contains(standing, LeaseID(l.Key)) {
			continue
		}
		lease := engine.Lease{Key: l.Key, ID: c.Tx.Stamp()}
		err := s.transaction(ctx, func() error { return s.startLease(ctx, &lease, r.Heartbeat) })
		if err == nil {
			return lease, engine.Took(r.Locks[i : i+1]), nil
		} else if !s.isContention(err) {
			return lease, engine.Answer{}, err
		}
	}
	return engine.Lease{}, engine.Answer{Code: engine.TimedOut}, nil
}

// evict locks a name's rows, and clears its last lease away, unless that stands.
func (s *statements) evict(ctx context.Context, key lock.Key) error {
	o, err := s.write(ctx, upsert{ids: rowsOf(key), evicts: true}, true)
	if err == nil && o != written {
		return errUndone
	}
	return err
}

func (s *statements) startLease(ctx context.Context, l *engine.Lease, heartbeat time.Duration) error {
	if err := s.evict(ctx, l.Key); err != nil {
		return err
	}
	// A purge raises the floor as it deletes the lease row, so the floor is read after that row is locked.
	row := LeaseID(l.Key)
	tokens, err := s.numbers(ctx, s.c, "SELECT id, token FROM {table} WHERE id IN ("+list(row, floorID)+") LIMIT 2")
	if err != nil {
		return err
	}
	l.Token = max(tokens[row], tokens[floorID]) + 1
	if _, err := s.run(ctx, fmt.Sprintf("UPDATE {table} {key} SET leased = CASE WHEN id = '%[1]s' THEN 1 ELSE leased END, "+
		"lease = CASE WHEN id = '%[1]s' THEN lease ELSE %[3]d END WHERE id IN ('%[1]s', '%[2]s')", ID(l.Key), ID(l.Companion()), l.ID)); err != nil {
		return err
	}
	host, _ := os.Hostname()
	program := fmt.Sprintf("%s (pid %d)", filepath.Base(os.Args[0]), os.Getpid())
	l.Since = time.Now()
	_, err = s.run(ctx, fmt.Sprintf("UPDATE {table} SET lease = %d, token = %d, term = %d, taken_at = {now}, expires_at = {now} + %[3]d, revoked = 0, "+
		"principal = ?, name = ?, host = ?, program = ? WHERE id = '%s'", l.ID, l.Token, engine.LeaseHeartbeats*(heartbeat.Microseconds()+1), row),
		l.Principal, l.Name, strings.ToValidUTF8(host, "?"), strings.ToValidUTF8(program, "?"))
	return err
}

// stand is the condition for those of leases that can be renewed.
func stand(leases ...engine.Lease) string {
	return fmt.Sprintf("id IN (%s) AND lease IN (%s) AND revoked = 0 AND expires_at > {now}",
		list(each(leases, func(l engine.Lease) string { return LeaseID(l.Key) })...),
		strings.Join(each(leases, func(l engine.Lease) string { return strconv.FormatInt(l.ID, 10) }), ","))
}

// renewal never shortens a term, as one that was given up may land after the next.
const renewal = "UPDATE {table} {key} SET writes = writes + 1, expires_at = CASE WHEN expires_at > {now} + term THEN expires_at ELSE {now} + term END WHERE "

// Renew sends one statement. Only if that does not renew them all does it find out which.
func (e *Engine) Renew(ctx context.Context, c engine.Conn, leases []engine.Lease, wait time.Duration) (renewed, ended []int64, err error) {
	s, idOf := e.on(c, wait), func(l engine.Lease) int64 { return l.ID }
	waitsTooLong := wait < time.Second && e.waitsInSeconds != nil && e.waitsInSeconds(c) // one locked row would cost all leases
	if e.autocommits != "" && !waitsTooLong {
		rows, err := e.within(ctx, s, wait, renewal+stand(leases...)+" AND {writable} AND "+e.autocommits)
		if err == nil && ctx.Err() == nil && rows == int64(len(leases)) {
			return each(leases, idOf), nil, nil
		} else if err != nil && !s.isContention(err) {
			s.discard()
			return nil, nil, e.explainFailure(err)
		}
	}
	err = s.transaction(ctx, func() error {
		query := fmt.Sprintf("SELECT id, lease FROM {table} {key} WHERE %s LIMIT %d", stand(leases...), len(leases))
		free, err := s.numbers(ctx, c, query+" {skip}")
		if err != nil {
			return err
		}
		standing, err := s.numbers(ctx, c, query)
		if err != nil {
			return err
		}
		var due []engine.Lease
		for _, l := range leases {
			if row := LeaseID(l.Key); standing[row] != l.ID {
				ended = append(ended, l.ID)
			} else if free[row] == l.ID {
				due = append(due, l)
			}
		}
		renewed = each(due, idOf)
		return s.renewLocked(ctx, due)
	})
	if err != nil {
		return nil, nil, e.explainFailure(err)
	}
	return renewed, ended, nil
}

func (s *statements) renewLocked(ctx context.Context, leases []engine.Lease) error {
	if len(leases) == 0 {
		return nil
	}
	var writable bool
	if err := s.c.Row(s.forStatement(ctx), s.table.Render("SELECT {writable} LIMIT 1"), &writable); err != nil {
		return err
	} else if !writable {
		return engine.ErrReadOnly
	}
	rows, err := s.run(ctx, renewal+stand(leases...))
	if err == nil && rows != int64(len(leases)) { // one has just expired
		return errUndone
	}
	return err
}

// changeOne runs an update in a transaction of its own, and reports whether it found its row. It
// repeats one that has lost to another transaction.
func (e *Engine) changeOne(ctx context.Context, c engine.Conn, update string) (found bool, err error) {
	s := e.on(c, time.Second)
	for {
		err = s.transaction(ctx, func() error {
			rows, err := e.within(ctx, s, s.wait, update)
			found = rows > 0
			return err
		})
		if !s.isContention(err) || ctx.Err() != nil {
			return found && err == nil, e.explainFailure(err)
		}
	}
}

// Release leaves the name's row to the next holder, as a transaction that waits for the name may have locked it.
// It also finds a lease that an unanswered Release has ended.
func (e *Engine) Release(ctx context.Context, c engine.Conn, l engine.Lease) (bool, error) {
	return e.changeOne(ctx, c, fmt.Sprintf("UPDATE {table} {key} SET writes = writes + 1, expires_at = 0, used_at = {seconds} "+
		"WHERE id = '%s' AND lease = %d AND revoked = 0 AND (expires_at > {now} OR expires_at = 0)", LeaseID(l.Key), l.ID))
}

// Fence writes, so that a cluster lets only this transaction or the next holder's commit.
func (e *Engine) Fence(ctx context.Context, c engine.Conn, l engine.Lease) (bool, error) {
	rows, err := e.exec(ctx, c, fmt.Sprintf("UPDATE {table} SET writes = writes + 1 WHERE id = '%s' AND lease = %d", ID(l.Companion()), l.ID))
	return rows > 0, e.explainFailure(err)
}
