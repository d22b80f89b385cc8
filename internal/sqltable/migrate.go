package sqltable

import (
	"context"
	"errors"
	"fmt"

	"gorm.io/gorm"
)

// Create runs ddl if the table is missing, and checks that it has the columns. It looks first
// because DDL needs its grant even with IF NOT EXISTS, and may wait for open transactions. Outside a
// transaction, several processes can run a ddl of one statement at once.
func (c *Conn) Create(ctx context.Context, ddl []string, columns string) error {
	found, err := Column[int](ctx, c, c.dialect.exists, c.schema, c.name)
	if err != nil {
		return err
	}
	if len(found) == 0 {
		for _, statement := range ddl {
			_, err := c.Exec(ctx, statement)
			// Whoever loses a race to create the table finds it whole.
			if err != nil && (len(ddl) > 1 || c.Probe(ctx, columns) != nil) {
				return err
			}
		}
	}
	if err := c.Probe(ctx, columns); err != nil {
		return fmt.Errorf("it exists, but its columns cannot be read: %w", err)
	}
	return nil
}

// Probe returns the server's error unless the table has the columns. It names them because
// PostgreSQL refuses a prepared SELECT * after the table has gained one. It is no query, as an
// error in one can make go-mssqldb hang on the next call.
func (c *Conn) Probe(ctx context.Context, columns string) error {
	_, err := c.Exec(ctx, "SELECT "+columns+" FROM {table} WHERE 1 = 0")
	return err
}

// HasUniqueKey reports whether a primary key or unique index is on that column alone. GORM's
// migrators do not tell that from part of a longer key, and dbresolver may send them to a replica.
func (c *Conn) HasUniqueKey(ctx context.Context, column string) (bool, error) {
	keys, err := Column[int](ctx, c, c.dialect.uniqueKeys, c.schema, c.name, column)
	return len(keys) > 0 && keys[0] > 0, err
}

// Alter runs ddl in a transaction of its own. It waits only 2 s for open transactions, as every
// later writer waits behind it.
func (c *Conn) Alter(ctx context.Context, ddl []string) error {
	// A transaction that ctx ended would return its connection with the changed setting.
	detached := context.WithoutCancel(ctx)
	return c.transaction(detached, func(tx gorm.ConnPool) error {
		run := func(ctx context.Context, statements ...string) error {
			for _, statement := range statements {
				if statement == "" {
					continue
				}
				if _, err := tx.ExecContext(ctx, c.Render(statement)); err != nil {
					return err
				}
			}
			return nil
		}
		err := run(ctx, append([]string{c.dialect.limitWait}, ddl...)...)
		return errors.Join(err, run(detached, c.dialect.restoreWait))
	})
}
