package mysql

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
)

func (*Engine) Survey(ctx context.Context, c engine.Conn) ([]engine.Finding, error) {
	s, err := survey(ctx, c)
	if err != nil {
		return nil, err
	}
	var comment string
	err = c.Row(ctx, "select @@version_comment limit 1", &comment) // which ProxySQL answers itself, in this spelling
	proxy := engine.Finding{Topic: "proxy", Value: "none seen; the server's own port is " + s.values["port"]}
	if strings.Contains(comment, "ProxySQL") {
		proxy.Value, proxy.Advice = "ProxySQL", "Send every statement of this user to the writer's hostgroup, or use LockTable."
	}
	level := cmp.Or(s.values["transaction_isolation"], s.values["tx_isolation"])
	idleLimit, _ := strconv.Atoi(s.values["wait_timeout"])
	commits := engine.Finding{Topic: "commits", Value: "asynchronous", Advice: engine.AdviseSynchronous}
	if s.isGalera() || s.isGroup() || s.values["aurora_version"] != "" {
		commits.Value, commits.Advice = "synchronous, in the cluster", ""
	} else if s.on("rpl_semi_sync_master_status") || s.on("rpl_semi_sync_source_status") {
		commits.Value, commits.Advice = "semi-synchronous", ""
	}
	return []engine.Finding{
		{Topic: "server", Value: s.values["version"] + " (" + s.values["version_comment"] + ")"},
		s.role(),
		proxy,
		engine.Finding{Topic: "isolation", Value: level}.Advise(level == "REPEATABLE-READ",
			"Prefer READ-COMMITTED. At this level, a lock after a read turns the transaction's later reads into locking reads."),
		engine.Finding{Topic: "frozen holder", Value: "wait_timeout = " + s.values["wait_timeout"]}.Advise(idleLimit > 600,
			"Lower it, for example to 60. A frozen process keeps its locks for that many seconds."),
		commits,
	}, err
}

func (s *server) readOnly() bool {
	return s.values["read_only"] != "OFF" && s.values["read_only"] != "0" || s.on("innodb_read_only")
}

func (s *server) role() engine.Finding {
	const adviseCluster = "Use LockTable, or SingleWriter if all clients reach the same node."
	role := func(value, advice string) engine.Finding {
		return engine.Finding{Topic: "role", Value: value, Advice: advice}
	}
	switch {
	case s.distributed() != "":
		return role("node of "+s.distributed(), "Use LockTable.")
	case s.readOnly():
		return role("replica or read-only", engine.AdvisePrimary)
	case s.isGalera() && !s.on("wsrep_ready"):
		return role("Galera node that is not ready", "Connect to a node of the primary component.")
	case s.isGalera():
		return role("Galera node", adviseCluster)
	case s.isGroup() && !s.on("group_replication_single_primary_mode"):
		return role("one of several primaries in Group Replication", adviseCluster)
	case s.replicates:
		return role("replica that takes writes", "Send all clients to one server and pass SingleWriter, or set read_only here.")
	default:
		return role("primary", "")
	}
}

func (m *Engine) CheckPrimary(ctx context.Context, c engine.Conn) error {
	refusal, err := m.evaluate(ctx, c, func(at place) string { return at.refusal(true) })
	if errors.Is(refusals[refusal.Int64], engine.ErrReadOnly) {
		return refusals[refusal.Int64]
	}
	return err
}
