package sqlserver

import (
	"context"
	"database/sql"
)

// Connect stops waiting when ctx ends, as go-mssqldb's login does not. A late connection goes to the pool.
func (Engine) Connect(ctx context.Context, db *sql.DB) (*sql.Conn, error) {
	type result struct {
		conn *sql.Conn
		err  error
	}
	opened := make(chan result)
	go func() {
		conn, err := db.Conn(ctx)
		select {
		case opened <- result{conn, err}:
		case <-ctx.Done():
			if err == nil {
				_ = conn.Close()
			}
		}
	}()
	select {
	case r := <-opened:
		return r.conn, r.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
