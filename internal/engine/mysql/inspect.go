package mysql

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

func (m *Engine) Inspect(ctx context.Context, c engine.Conn, key lock.Key) ([]engine.SessionInfo, error) {
	var name, companion string
	holder, err := m.evaluate(ctx, c, func(at place) string {
		name, companion = Name(at.database, key), Name(at.database, key.Companion())
		return "IS_USED_LOCK('" + name + "')"
	})
	if err != nil {
		return nil, err
	} else if !holder.Valid {
		return nil, engine.NoteReplica(m.CheckPrimary(ctx, c))
	}
	processes, err := mysqlProcesses(ctx, c)
	sessions := []engine.SessionInfo{processes[holder.Int64].info(holder.Int64, name, true)}
	for id, p := range processes {
		if id != holder.Int64 && slices.Contains(p.asking, name) {
			waiter := p.info(id, name, false)
			waiter.Inexact = slices.ContainsFunc(p.asking, func(other string) bool { return other != name && other != companion })
			sessions = append(sessions, waiter)
		}
	}
	return sessions, err
}

func (m *Engine) InspectAll(ctx context.Context, c engine.Conn, known []lock.Key) ([]engine.SessionInfo, error) {
	var database string
	var mariaDB bool
	if err := c.Row(ctx, "SELECT IFNULL(DATABASE(), ''), VERSION() LIKE '%MariaDB%'", &database, &mariaDB); err != nil {
		return nil, err
	}
	processes, processErr := mysqlProcesses(ctx, c)
	holders, listErr := mysqlListHolders(ctx, c, mariaDB)
	for _, err := range []error{processErr, listErr} {
		if err != nil && !errors.As(err, new(engine.IncompleteError)) {
			return nil, err
		}
	}
	names := map[string]string{}
	for _, p := range processes {
		known = append(known, p.announced...)
	}
	for _, key := range known {
		names[Name(database, key)] = key.Name
	}
	if listErr != nil { // the server can still be asked about each name that is known or awaited
		candidates := slices.Collect(maps.Keys(names))
		for _, p := range processes {
			candidates = append(candidates, p.asking...)
		}
		var err error
		if holders, err = mysqlAskHolders(ctx, c, candidates); err != nil {
			return nil, err
		}
	}
	var sessions []engine.SessionInfo
	add := func(id int64, key string, granted bool) {
		// Locks are server-wide, and only its session says which database a hash belongs to.
		if p, visible := processes[id]; !visible || p.database == database {
			s := p.info(id, key, granted)
			s.Name = names[key]
			sessions = append(sessions, s)
		}
	}
	for key, id := range holders {
		add(id, key, true)
	}
	for id, p := range processes {
		// Names are taken in order, so a statement waits for the first that it does not hold.
		if i := slices.IndexFunc(p.asking, func(key string) bool { return holders[key] != id }); i >= 0 {
			add(id, p.asking[i], false)
		}
	}
	return sessions, cmp.Or(engine.NoteReplica(m.CheckPrimary(ctx, c)), errors.Join(processErr, listErr))
}

// mysqlListHolders returns the session that holds each lock of the server.
func mysqlListHolders(ctx context.Context, c engine.Conn, mariaDB bool) (map[string]int64, error) {
	// The table is empty, and no error, while its instrument is off.
	query := `SELECT OBJECT_NAME, IS_USED_LOCK(OBJECT_NAME) FROM performance_schema.metadata_locks WHERE OBJECT_TYPE = 'USER LEVEL LOCK'
UNION SELECT NULL, NULL FROM DUAL WHERE NOT EXISTS (SELECT 1 FROM performance_schema.setup_instruments WHERE NAME = 'wait/lock/metadata/sql/mdl' AND ENABLED = 'YES')`
	needs := "GRANT SELECT ON performance_schema.*, with the instrument wait/lock/metadata/sql/mdl enabled"
	if mariaDB {
		query = "SELECT TABLE_SCHEMA, THREAD_ID FROM information_schema.METADATA_LOCK_INFO WHERE LOCK_TYPE = 'User lock'"
		needs = "INSTALL SONAME 'metadata_lock_info'"
	}
	holders := map[string]int64{}
	err := c.Query(ctx, query, nil, func(rows *sql.Rows) error {
		var key sql.NullString
		var id sql.NullInt64
		if err := rows.Scan(&key, &id); err != nil {
			return err
		} else if !key.Valid {
			return errInstrumentOff
		} else if id.Valid && !strings.HasPrefix(key.String, mysqlSincePrefix) {
			holders[key.String] = id.Int64
		}
		return nil
	})
	if mysqlNumber(err) != 0 || errors.Is(err, errInstrumentOff) {
		err = engine.IncompleteError{Err: fmt.Errorf("seeing locks that nobody waits for needs %s: %w", needs, err)}
	}
	return holders, err
}

var errInstrumentOff = errors.New("the instrument is off")

// mysqlAskHolders returns the session that holds each of keys, which must need no escaping.
func mysqlAskHolders(ctx context.Context, c engine.Conn, keys []string) (map[string]int64, error) {
	holders := map[string]int64{}
	slices.Sort(keys)
	for some := range slices.Chunk(slices.Compact(keys), 1000) { // a result has at most 4,096 columns
		ids, dest := make([]sql.NullInt64, len(some)), make([]any, len(some))
		for i := range ids {
			dest[i] = &ids[i]
		}
		if err := c.Row(ctx, "SELECT IS_USED_LOCK('"+strings.Join(some, "'), IS_USED_LOCK('")+"')", dest...); err != nil {
			return nil, err
		}
		for i, id := range ids {
			if id.Valid {
				holders[some[i]] = id.Int64
			}
		}
	}
	return holders, nil
}

func (p mysqlProcess) info(id int64, key string, granted bool) engine.SessionInfo {
	return engine.SessionInfo{ID: id, Key: key, Granted: granted, Host: p.host, Age: p.age, Token: fmt.Sprint(p.statement, "/", p.now)}
}

// ByHand says how a person takes key. Without a database it cannot tell what the server sees.
func ByHand(key lock.Key, database string) engine.ByHand {
	hash := fmt.Sprintf("SHA2(CONCAT(CAST(DATABASE() AS BINARY), x'%x'), 256)", "\x00"+key.Principal+"\x00"+key.Name)
	way := engine.ByHand{Server: "MySQL and MariaDB", Take: "SELECT GET_LOCK(" + hash + ", 5); -- 1 if granted", Release: "SELECT RELEASE_LOCK(" + hash + "); -- after any COMMIT"}
	if database != "" {
		way.Key = Name(database, key)
	}
	return way
}
