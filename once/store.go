package once

import (
	"context"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/sqltable"
	"github.com/gorm-applock/applock/internal/txstate"
)

// store runs a dialect's statements on one table, through one pool or transaction.
type store struct {
	*dialect
	*sqltable.Conn
	table Table
	db    *gorm.DB
}

// open returns the table where a write through db would go.
func (t Table) open(db *gorm.DB) (store, error) {
	source, err := sqltable.Source(db)
	if err != nil {
		return store{}, err
	}
	table, err := sqltable.New(db.Name(), string(t), maxTableName)
	if err != nil {
		return store{}, err
	}
	return store{dialect: dialects[db.Name()], Conn: &sqltable.Conn{Table: table}, table: t}.on(source), nil
}

// on returns the same table, through db.
func (s store) on(db *gorm.DB) store {
	s.db, s.Conn = db, &sqltable.Conn{Table: s.Table, Pool: db.Statement.ConnPool, Guard: txstate.Send, Logger: db.Logger}
	return s
}

func (s store) ctx() context.Context { return s.db.Statement.Context }

// failed classifies a statement's error as the plugin does its own, whatever the driver calls it.
func (s store) failed(verb string, err error) error {
	if ended := s.ctx().Err(); ended != nil {
		if !errors.Is(err, ended) {
			err = fmt.Errorf("%w: %w", ended, err)
		}
		err = fmt.Errorf("%w: %w", applock.ErrCanceled, err)
	} else if s.stale != nil && s.stale(err) {
		err = fmt.Errorf("%w: %w", applock.ErrStaleSnapshot, err)
	}
	return fmt.Errorf("once: %s table %s: %w", verb, s.table, err)
}
