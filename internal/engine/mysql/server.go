package mysql

import (
	"context"
	"database/sql"
	"fmt"
	"math"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// server is what a survey has found out about one.
type server struct {
	// values has its variables and its status, by their names in lower case.
	values map[string]string
	at     time.Time
	// replicates says that it applies another server's changes.
	replicates bool
	programs   atomic.Pointer[programs]
}

// surveyLasts is how soon a change is noticed that no lock statement can see for itself.
const surveyLasts = time.Minute

// Each server has only some of these. They need no privilege.
var surveyQueries = []string{
	`SHOW SESSION VARIABLES WHERE Variable_name IN ('version', 'version_comment', 'read_only', 'innodb_read_only', 'wsrep_on', 'wsrep_provider',
'group_replication_group_name', 'group_replication_single_primary_mode', 'tx_isolation', 'transaction_isolation', 'wait_timeout', 'port', 'aurora_version')`,
	`SHOW GLOBAL STATUS WHERE Variable_name IN ('wsrep_ready', 'Slave_running', 'Rpl_semi_sync_master_status', 'Rpl_semi_sync_source_status')`,
}

func survey(ctx context.Context, c engine.Conn) (*server, error) {
	s := &server{values: map[string]string{}, at: time.Now()}
	for _, query := range surveyQueries {
		err := c.Query(ctx, query, nil, func(rows *sql.Rows) error {
			var name, value sql.NullString
			err := rows.Scan(&name, &value)
			s.values[strings.ToLower(name.String)] = value.String
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	s.replicates = s.on("slave_running")
	return s, nil
}

func (m *Engine) serverOf(ctx context.Context, c engine.Conn, id int64) (*server, error) {
	if known, ok := m.servers.Load(id); ok && time.Since(known.(*server).at) < surveyLasts {
		return known.(*server), nil
	}
	s, err := survey(ctx, c)
	if err == nil {
		m.servers.Store(id, s)
	}
	return s, err
}

// forgetOldSurvey has the next statement ask the server again, if the last survey is old.
func (m *Engine) forgetOldSurvey() {
	if at := m.last.Load(); at != nil && time.Since(at.at) >= surveyLasts {
		m.last.CompareAndSwap(at, nil)
	}
}

func (s *server) on(name string) bool { return s.values[name] == "ON" || s.values[name] == "1" }

func (s *server) isGalera() bool { return s.on("wsrep_on") && s.values["wsrep_provider"] != "none" }

func (s *server) isGroup() bool { return s.values["group_replication_group_name"] != "" }

// distributed names a database that speaks MySQL's protocol, but whose GET_LOCK does not keep the contract.
func (s *server) distributed() string {
	for _, name := range []string{"TiDB", "Vitess"} {
		if strings.Contains(s.values["version"], name) {
			return name
		}
	}
	return ""
}

// Why a server gets no locks. The numbers are beyond any name's position.
const (
	refusedReadOnly = math.MaxInt32 - iota
	refusedNotReady
	refusedWriters
	refusedDistributed
)

var refusals = map[int64]error{
	refusedReadOnly: engine.ErrReadOnly,
	refusedNotReady: fmt.Errorf("%w (this Galera node is not wsrep_ready)", engine.ErrReadOnly),
	refusedWriters: fmt.Errorf("%w: the server is a node of a Galera or multi-primary Group Replication cluster, where each node has locks of its own; "+
		"use LockTable, or SingleWriter if all clients reach the same node", lock.ErrUnsupported),
	refusedDistributed: fmt.Errorf("%w: on TiDB and Vitess, GET_LOCK does not let a holder read what the last one committed; use LockTable", lock.ErrUnsupported),
}

const warnReplicates = "this server replicates from another, and is not read_only. If both take writes, a lock on one excludes nobody on the other. " +
	"Send all clients to one of them and pass SingleWriter, or set read_only here"

// refusal is an expression that is NULL if the server may grant locks now, and otherwise says why not.
func (s *server) refusal(singleWriter bool) string {
	if s.distributed() != "" {
		return strconv.Itoa(refusedDistributed)
	}
	// Aurora marks its readers with innodb_read_only alone.
	cases := "WHEN CONCAT(@@read_only) NOT IN ('0', 'OFF') OR @@innodb_read_only THEN " + strconv.Itoa(refusedReadOnly)
	_, mayBeGalera := s.values["wsrep_on"]
	switch {
	case s.isGalera() && singleWriter:
		cases += " WHEN (SELECT VARIABLE_VALUE FROM /*M! information_schema */ /*!50700 performance_schema */.global_status " +
			"WHERE VARIABLE_NAME = 'wsrep_ready') <> 'ON' THEN " + strconv.Itoa(refusedNotReady)
	case singleWriter:
	case s.isGroup():
		cases += " WHEN NOT @@group_replication_single_primary_mode THEN " + strconv.Itoa(refusedWriters)
	case mayBeGalera:
		cases += " WHEN @@wsrep_on AND @@wsrep_provider <> 'none' THEN " + strconv.Itoa(refusedWriters)
	}
	return "CASE " + cases + " END"
}

// learnSnapshot finds out, once, whether BEGIN or a driver's wrapper has used a table before the first
// lock, and so may have started the snapshot. Only then has InnoDB a savepoint to set.
func (m *Engine) learnSnapshot(ctx context.Context, c engine.Conn, r engine.Request) error {
	if !r.Unused || m.snapshotAtBegin.Load() != nil {
		return nil
	}
	var name string
	var counts [2]int64
	for i := range counts {
		err := c.Query(ctx, "SHOW SESSION STATUS LIKE 'Handler_savepoint'", nil, func(rows *sql.Rows) error { return rows.Scan(&name, &counts[i]) })
		if err == nil && i == 0 {
			_, err = c.Exec(ctx, "SAVEPOINT applock_probe")
		}
		if err != nil {
			return err
		}
	}
	early := counts[1] > counts[0]
	m.snapshotAtBegin.Store(&early)
	return nil
}
