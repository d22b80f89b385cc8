package mysql

import (
	"context"
	"fmt"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

func (m *Engine) Sessions() (engine.Sessions, error) { return m, nil }

func (m *Engine) lockSession(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	companions := make([]lock.Key, len(r.Locks))
	for i, l := range r.Locks {
		companions[i] = l.Companion()
	}
	// It stops at the first name that is granted together with its companion.
	position, refusal, err := m.walk(ctx, c, r, func(calls *strings.Builder, database string, i int) {
		l := r.Locks[i]
		fmt.Fprintf(calls, "CASE GET_LOCK('%[1]s', %[2]s) WHEN 0 THEN NULL WHEN 1 THEN "+
			"CASE GET_LOCK('%[3]s', %[4]s) WHEN 1 THEN IF(RELEASE_LOCK('%[3]s'), %[5]d, -%[5]d) WHEN 0 THEN IF(RELEASE_LOCK('%[1]s'), NULL, -%[5]d) ELSE -%[5]d END "+
			"ELSE -%[5]d END", Name(database, l.Key), mysqlWait(r.Wait, 0, l.NoWait), Name(database, companions[i]), mysqlWait(r.Wait, 1, l.NoWait), i+1)
		calls.WriteString(mysqlAnnouncement(r, l.Key))
	}, companions...)
	if err != nil || refusal.Code != 0 {
		return refusal, err
	}
	return engine.Took(r.Locks[max(position-1, 0):position]), nil
}

func (m *Engine) ReleaseSession(ctx context.Context, c engine.Conn, l lock.Lock) (bool, error) {
	return m.release(ctx, c, []lock.Key{l.Key})
}

func (m *Engine) CheckFence(ctx context.Context, c engine.Conn, key, witness lock.Key) (held, fenced bool, err error) {
	return m.checkHolder(ctx, c, key, func(database string) string {
		return "1 + (IS_USED_LOCK('" + Name(database, witness) + "') IS NOT NULL)"
	})
}

// checkHolder answers with then, if c holds key. The sessions of a primary that has become a replica
// go on, but the new primary knows nothing of their locks.
func (m *Engine) checkHolder(ctx context.Context, c engine.Conn, key lock.Key, then func(database string) string) (held, fenced bool, err error) {
	code, err := m.evaluate(ctx, c, func(at place) string {
		return fmt.Sprintf("CASE WHEN %s IS NOT NULL THEN 3 WHEN IS_USED_LOCK('%s') = CONNECTION_ID() THEN %s ELSE 0 END", at.refusal(true), Name(at.database, key), then(at.database))
	})
	return engine.FenceAnswer(code.Int64, err)
}
