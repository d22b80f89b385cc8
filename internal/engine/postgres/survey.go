package postgres

import (
	"context"
	"fmt"
	"strings"

	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
)

// Batch is refused behind Pgpool-II. That does not count a lock that came with BEGIN as a write,
// and so would send the transaction's reads to a standby.
func (p *Engine) Batch(ctx context.Context, c engine.Conn) (connector.Batch, bool) {
	if behind := p.pgpool.Load(); behind != nil {
		return connector.Batch{}, !*behind
	}
	behind, err := behindPgpool(ctx, c)
	if err == nil {
		p.pgpool.Store(&behind)
	}
	return connector.Batch{}, err == nil && !behind
}

// behindPgpool asks what only Pgpool-II answers; PostgreSQL itself gives an error. c has no transaction.
func behindPgpool(ctx context.Context, c engine.Conn) (bool, error) {
	_, err := c.Pool.ExecContext(ctx, "SHOW pool_version") // with no logger, and no prepared statement
	if sqlState(err) == "42704" {                          // no such setting
		return false, nil
	}
	return err == nil, err
}

const pgSurvey = `/*NO LOAD BALANCE*/ SELECT version(), ` + pgDemoted + `, current_setting('default_transaction_isolation'),
current_setting('idle_in_transaction_session_timeout'), current_setting('synchronous_commit'), current_setting('synchronous_standby_names'),
coalesce(inet_server_port(), 0)`

func (*Engine) Survey(ctx context.Context, c engine.Conn) ([]engine.Finding, error) {
	var version, level, idleLimit, commit, standbys string
	var demoted bool
	var port int
	if err := c.Row(ctx, pgSurvey, &version, &demoted, &level, &idleLimit, &commit, &standbys, &port); err != nil {
		return nil, err
	}
	pgpool, err := behindPgpool(ctx, c)
	proxy := fmt.Sprintf("none seen; the server's own port is %d", port)
	if pgpool {
		proxy = "Pgpool-II"
	}
	version, _, _ = strings.Cut(version, " on ")
	return []engine.Finding{
		{Topic: "server", Value: version},
		engine.Finding{Topic: "role", Value: map[bool]string{false: "primary", true: "standby or read-only"}[demoted]}.Advise(demoted, engine.AdvisePrimary),
		engine.Finding{Topic: "proxy", Value: proxy}.Advise(pgpool,
			"Keep disable_load_balance_on_write on, and the advisory lock functions out of read_only_function_list, or reads under a lock go to a standby."),
		engine.Finding{Topic: "isolation", Value: level}.Advise(!strings.HasPrefix(level, "read "),
			"Let WithAppLocks begin each transaction and take all its names. A lock in an open transaction is ErrStaleSnapshot at this level."),
		engine.Finding{Topic: "frozen holder", Value: "idle_in_transaction_session_timeout = " + idleLimit}.Advise(idleLimit == "0",
			"Set it, for example to 60s. Without it a frozen process keeps its locks until its connection ends."),
		engine.Finding{Topic: "commits", Value: fmt.Sprintf("synchronous_commit = %s, synchronous_standby_names = '%s'", commit, standbys)}.Advise(
			standbys == "" || commit == "off" || commit == "local", engine.AdviseSynchronous),
	}, err
}

func (*Engine) CheckPrimary(ctx context.Context, c engine.Conn) error {
	demoted, err := c.Exec(ctx, "/*NO LOAD BALANCE*/ SELECT WHERE "+pgDemoted)
	if demoted > 0 {
		return engine.ErrReadOnly
	}
	return err
}
