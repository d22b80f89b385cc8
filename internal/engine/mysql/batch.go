package mysql

import (
	"context"
	"database/sql"

	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// batches are a plain list, which needs multiStatements in the DSN, and MariaDB's compound statement.
var batches = []connector.Batch{{}, {Open: "BEGIN NOT ATOMIC ", Close: "; END"}}

type batching struct {
	connector.Batch
	works bool
}

func (m *Engine) Batch(ctx context.Context, c engine.Conn) (connector.Batch, bool) {
	known := m.batching.Load()
	if known == nil {
		found, err := findBatch(ctx, c)
		if err != nil {
			return connector.Batch{}, false
		}
		known = &found
		m.batching.Store(known)
	}
	return known.Batch, known.works
}

// findBatch tries each kind, past the logger, as a refusal is no failure. It leaves a cluster alone,
// which decides conflicts in COMMIT and may repeat that statement.
func findBatch(ctx context.Context, c engine.Conn) (batching, error) {
	s, err := survey(ctx, c)
	if err != nil || s.isGalera() || s.isGroup() || s.distributed() != "" {
		return batching{}, err
	}
	// With RELEASE the server hangs up after COMMIT, before it has answered the message.
	var completion string
	if err := c.Pool.QueryRowContext(ctx, "SELECT @@completion_type LIMIT 1").Scan(&completion); err != nil || completion == "RELEASE" {
		return batching{}, err
	}
	const session = "SELECT CONCAT(" + mysqlServerID + ", '/', CONNECTION_ID()) LIMIT 1"
	for _, b := range batches {
		var begunIn, readIn sql.NullString
		err := c.Pool.QueryRowContext(ctx, b.Join("START TRANSACTION", session)).Scan(&begunIn)
		if err == nil {
			// A proxy that has not noticed the transaction would send its reads to a replica.
			err = c.Pool.QueryRowContext(ctx, session).Scan(&readIn)
		}
		if _, failure := c.Pool.ExecContext(ctx, "ROLLBACK AND NO CHAIN NO RELEASE"); failure != nil {
			return batching{}, failure
		} else if err == nil && begunIn == readIn {
			return batching{b, true}, nil
		}
	}
	return batching{}, nil
}

// ReleaseQuery gives no row in another place than the last, where Reset does the work.
func (m *Engine) ReleaseQuery(keys []lock.Key) string {
	at := m.last.Load()
	if at == nil || len(keys) == 0 {
		return ""
	}
	return "SELECT 1 FROM DUAL WHERE IF(" + at.condition() + ", " + releaseAll(at.database, keys) + ", 0) LIMIT 1"
}
