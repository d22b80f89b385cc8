package table

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/sqltable"
	"github.com/gorm-applock/applock/internal/txstate"
)

// Revoke leaves the term as it is: the holder may not hear of it, and go on until then.
func (e *Engine) Revoke(ctx context.Context, c engine.Conn, listed engine.SessionInfo) (bool, error) {
	id, err := strconv.ParseInt(listed.Token, 10, 64)
	hash, isLease := strings.CutPrefix(listed.Key, "l")
	if err != nil || !isLease || strings.Trim(hash, "0123456789abcdef") != "" {
		return false, fmt.Errorf("%w: the entry is not a lease that Inspect has listed", lock.ErrInvalid)
	}
	revoked, err := e.changeOne(ctx, c, fmt.Sprintf("UPDATE {table} SET revoked = 1, writes = writes + 1 WHERE id = 'l%s' AND lease = %d AND expires_at > {now}", hash, id))
	if revoked {
		// This fails the holder's next Fence. If one is open, the next heartbeat stops the holder anyway.
		s := e.on(c, 0)
		_ = s.transaction(ctx, func() error {
			_, err := e.within(ctx, s, 0, fmt.Sprintf("UPDATE {table} SET lease = 0 WHERE id = 'p%s' AND lease = %d", hash, id))
			return err
		})
	}
	return revoked, err
}

// Inspect lists a name's lease. No portable SQL shows who has locked a row.
func (e *Engine) Inspect(ctx context.Context, c engine.Conn, key lock.Key) ([]engine.SessionInfo, error) {
	return e.inspect(ctx, c, "id = '"+LeaseID(key)+"'", func() ([]engine.SessionInfo, error) { return e.Engine.Inspect(ctx, c, key) })
}

// InspectAll lists all leases.
func (e *Engine) InspectAll(ctx context.Context, c engine.Conn, known []lock.Key) ([]engine.SessionInfo, error) {
	return e.inspect(ctx, c, isLeaseRow, func() ([]engine.SessionInfo, error) { return e.Engine.InspectAll(ctx, c, known) })
}

func (e *Engine) inspect(ctx context.Context, c engine.Conn, rows string, server func() ([]engine.SessionInfo, error)) ([]engine.SessionInfo, error) {
	reader := e.apart(c)
	reader.Guard = txstate.Send
	infos, err := sqltable.Select(ctx, reader, func(s *engine.SessionInfo) []any {
		s.Mode, s.Granted, s.Owner = lock.Exclusive, true, engine.Session.String()
		return []any{&s.Key, &s.Token, &s.Name, &s.Host, &s.Program, &s.Age}
	}, "SELECT id, lease, name, host, program, 1000 * ({now} - taken_at) FROM {table} WHERE "+rows+" AND expires_at > {now}")
	if err != nil || !e.KeepServerLocks {
		return infos, e.explainFailure(err)
	}
	more, err := server()
	return append(infos, more...), err
}

// Survey leaves out the advice that the table has followed.
func (e *Engine) Survey(ctx context.Context, c engine.Conn) ([]engine.Finding, error) {
	findings, err := e.Engine.Survey(ctx, c)
	for i, f := range findings {
		if !e.KeepServerLocks && strings.Contains(f.Advice, "LockTable") {
			findings[i].Advice = ""
		}
	}
	return findings, err
}
