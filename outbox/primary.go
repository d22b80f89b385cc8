package outbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock/internal/engine"
	engines "github.com/gorm-applock/applock/internal/engine/dialect"
	"github.com/gorm-applock/applock/internal/gormx"
)

// primaryCheck keeps a relay off a server that has been demoted. That closes no connection, and a relay
// with nothing to claim would get no error from it either.
type primaryCheck struct {
	db     *gorm.DB
	engine engine.Engine
	last   time.Time
}

const primaryCheckInterval = 5 * time.Second

func newPrimaryCheck(db *gorm.DB) (*primaryCheck, error) {
	e, err := engines.New(db)
	return &primaryCheck{db: db, engine: e, last: time.Now()}, err
}

// run closes the pool's connections to such a server, after a failure or else now and then.
func (p *primaryCheck) run(ctx context.Context, failed bool) (err error) {
	source, _ := gormx.Unwrap(p.db.Statement.ConnPool)
	pool, pooled := source.(*sql.DB)
	if !pooled || !failed && time.Since(p.last) < primaryCheckInterval {
		return nil
	}
	p.last = time.Now()
	ctx, cancel := context.WithTimeout(ctx, primaryCheckInterval)
	defer cancel()
	for range pool.Stats().Idle + 1 {
		conn, connErr := p.engine.Connect(ctx, pool)
		if connErr != nil {
			return nil // the relay's next statement reports it
		}
		err = p.engine.CheckPrimary(ctx, engine.Conn{Pool: conn, Config: &gorm.Config{Logger: logger.Discard}})
		if !errors.Is(err, engine.ErrReadOnly) {
			_ = conn.Close()
			return nil
		}
		gormx.Discard(conn)
	}
	return fmt.Errorf("outbox: %w", err)
}
