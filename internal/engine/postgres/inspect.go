package postgres

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

const (
	pgAdvisoryLocks = "l.locktype = 'advisory' AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())"
	// pgShownKey is the argument of pg_advisory_lock. Other programs may use the form with two.
	pgShownKey = "CASE l.objsubid WHEN 1 THEN (l.classid::bigint << 32 | l.objid::bigint)::text ELSE l.classid::int || ',' || l.objid::int END"
	// A session lock, and a wait for one, is a series of transactions, so its mark stands for it. Outside
	// a transaction, where other programs keep session locks, only the last statement's end tells holds apart.
	pgToken = `coalesce(substring(a.query FROM '^/[*] applock wait ([0-9]{1,18}) '),
	concat(l.virtualtransaction, CASE WHEN a.xact_start IS NULL THEN extract(epoch FROM a.state_change) END))`
	pgAge = `coalesce(1e6 * extract(epoch FROM clock_timestamp() - a.query_start) + substring(a.query FROM '^/[*] applock wait [0-9]+ ([0-9]{1,18}) ')::bigint,
	1e6 * extract(epoch FROM clock_timestamp() - coalesce(a.xact_start, a.state_change)), 0)::bigint`
	pgFrom = " FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid WHERE " + pgAdvisoryLocks

	pgInspect = `SELECT coalesce(l.pid, 0), ` + pgShownKey + `, ` + pgToken + `, l.mode = 'ShareLock', l.granted,
	coalesce(a.client_hostname, host(a.client_addr), ''), coalesce(a.application_name, ''),
	` + pgAge + `,
	coalesce(a.query = '<insufficient privilege>', false)` + pgFrom

	pgTerminate = `SELECT WHERE (SELECT pg_terminate_backend(l.pid)` + pgFrom + `
	AND l.pid = $1::bigint AND ` + pgShownKey + ` = $2::text AND ` + pgToken + ` = $3::text AND l.granted = $4::boolean LIMIT 1)`
)

func (p *Engine) Inspect(ctx context.Context, c engine.Conn, key lock.Key) ([]engine.SessionInfo, error) {
	sessions, err := p.list(ctx, c, pgInspect+" AND "+pgLocksOn(Key(key)))
	for i := range sessions {
		sessions[i].Inexact = false // the whole name is known
	}
	return sessions, err
}

func (p *Engine) InspectAll(ctx context.Context, c engine.Conn, known []lock.Key) ([]engine.SessionInfo, error) {
	sessions, err := p.list(ctx, c, pgInspect)
	names := map[string]string{}
	for _, key := range known {
		names[strconv.FormatInt(Key(key), 10)] = key.Name
	}
	for i, s := range sessions {
		if name, ok := names[s.Key]; ok {
			sessions[i].Name, sessions[i].Inexact = name, false
		}
	}
	return sessions, err
}

func (p *Engine) list(ctx context.Context, c engine.Conn, query string) ([]engine.SessionInfo, error) {
	var sessions []engine.SessionInfo
	var missingGrant error
	err := c.Query(ctx, query, nil, func(rows *sql.Rows) error {
		var s engine.SessionInfo
		var shared, hidden bool
		err := rows.Scan(&s.ID, &s.Key, &s.Token, &shared, &s.Granted, &s.Host, &s.Program, &s.Age, &hidden)
		s.Age *= time.Microsecond
		if shared {
			s.Mode = lock.Shared
		}
		if hidden {
			missingGrant = engine.IncompleteError{Err: errors.New("seeing the host and age of other roles' sessions needs GRANT pg_read_all_stats")}
		}
		sessions = append(sessions, s)
		return err
	})
	if err != nil {
		return nil, err
	}
	pgReadAnnouncements(sessions)
	return sessions, cmp.Or(engine.NoteReplica(p.CheckPrimary(ctx, c)), missingGrant)
}

func (*Engine) Terminate(ctx context.Context, c engine.Conn, s engine.SessionInfo) (bool, error) {
	const insufficientPrivilege = "42501"
	ended, err := c.Exec(ctx, pgTerminate, s.ID, s.Key, s.Token, s.Granted)
	if sqlState(err) == insufficientPrivilege {
		err = fmt.Errorf("ending another role's session needs GRANT pg_signal_backend, and a superuser's needs a superuser: %w", err)
	}
	return ended == 1, err
}

// ByHand says how a person takes key.
func ByHand(key lock.Key) engine.ByHand {
	return engine.ByHand{Server: "PostgreSQL", Key: strconv.FormatInt(Key(key), 10), Release: "COMMIT;",
		Take: fmt.Sprintf("BEGIN ISOLATION LEVEL READ COMMITTED;\nSELECT pg_advisory_xact_lock(%d);", Key(key))}
}
