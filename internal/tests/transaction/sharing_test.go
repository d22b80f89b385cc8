package transaction_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

// These tests are about work under a context that could get past its transaction, or its locks.

func TestGoroutinesUnderOneContextTakeTurnsAtAName(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		db := w.Pool(applock.JoinContext())
		require.NoError(w, applock.Run(w.Context(), db, "a", func(outer context.Context) error {
			world.InParallel(4, func(int) {
				for range 10 {
					assert.NoError(w, applock.Run(outer, db, "counter", func(ctx context.Context) error {
						again := func(ctx context.Context) error {
							return applock.Run(ctx, db, "counter", func(context.Context) error { return nil }, world.NoWait)
						}
						return errors.Join(world.Increment(db.WithContext(ctx)), again(outer), <-world.Start(func() error { return again(ctx) }))
					}))
				}
			})
			return applock.Run(outer, db, "counter", func(context.Context) error {
				return <-world.Start(func() error {
					ran, err := applock.TryWithAppLock(db.WithContext(outer), "counter", w.MustNotRun)
					assert.False(w, ran)
					return err
				})
			})
		}))
		assert.Equal(w, 40, w.Total())
	})
}

func TestSessionLockUnderAContextsTransactionIsRefused(t *testing.T) {
	world.Each(t, func(w *world.World) {
		db := w.Pool(applock.JoinContext())
		require.NoError(w, applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
			assert.ErrorContains(w, applock.WithSessionLock(db.WithContext(ctx), "b", func(context.Context) error { return w.MustNotRun(nil) }), "Detach")
			return applock.WithSessionLock(db.WithContext(applock.Detach(ctx)), "b", world.Idle)
		}))
	}, testdb.Postgres)
}

// otherPool is another plugin's wrapper, which hides Begin from this one.
type otherPool struct{ *sql.DB }

func (p otherPool) GetDBConn() (*sql.DB, error) { return p.DB, nil }

func TestNoWriteWithTheContextOutlivesItsRollbackInSilence(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		create := func(tx *gorm.DB) error { return tx.Create(&world.Counter{ID: 2}).Error }
		try := func(db *gorm.DB, want error, write func(withContext *gorm.DB) error) {
			w.Helper()
			for range 6 { // dbresolver picks at random
				require.ErrorIs(w, applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
					assert.ErrorIs(w, write(db.WithContext(ctx)), want)
					return world.ErrBoom
				}), world.ErrBoom)
				require.Equal(w, []int{1}, ids(w, w.Rival))
			}
		}
		db := w.Pool(applock.JoinContext())
		try(db, applock.ErrInvalid, func(c *gorm.DB) error {
			return db.Transaction(func(tx *gorm.DB) error { return create(tx.WithContext(c.Statement.Context)) })
		})
		try(db, applock.ErrInvalid, func(c *gorm.DB) error {
			return c.Connection(func(conn *gorm.DB) error { return conn.Transaction(create) })
		})
		try(db, nil, func(c *gorm.DB) error { return c.Session(&gorm.Session{PrepareStmt: true}).Transaction(create) })

		db = w.Open(w)
		db.ConnPool = otherPool{world.SQLDB(w, db)}
		db.Statement.ConnPool = db.ConnPool
		require.NoError(w, db.Use(applock.New(applock.JoinContext())))
		try(db, applock.ErrInvalid, func(c *gorm.DB) error { return c.Transaction(create) })

		one := func() []gorm.Dialector { return []gorm.Dialector{w.Dialector()} }
		var log *world.Log
		use := func(resolver *dbresolver.DBResolver) {
			db, log = w.Logged(applock.JoinContext())
			require.NoError(w, db.Use(resolver))
			closeResolver(w, resolver)
		}
		use(dbresolver.Register(dbresolver.Config{Sources: append(one(), one()...), Replicas: one()}).Register(dbresolver.Config{Replicas: one()}, &world.Counter{}))
		try(db, nil, create)
		try(db, nil, func(c *gorm.DB) error { return c.Exec("INSERT INTO counters VALUES (2, 0)").Error })
		try(db, nil, func(c *gorm.DB) error { return c.Clauses(dbresolver.Write).Transaction(create) })
		try(db, nil, func(c *gorm.DB) error { return c.Clauses(dbresolver.Read).Transaction(create) })
		assert.Empty(w, log.Lines("outside"))

		use(dbresolver.Register(dbresolver.Config{Sources: one()}, &world.Counter{}))
		try(db, nil, func(c *gorm.DB) error { return c.Take(&world.Counter{}).Error })
		assert.Len(w, log.Lines("outside the context's transaction"), 1)
	}, testdb.Postgres)
}

func TestNestedRollbackRacesNoOtherGoroutinesWrite(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		db, write := w.Pool(applock.JoinContext()), "INSERT INTO counters VALUES (?, 0) RETURNING id"
		if w.Engine == testdb.Postgres {
			write = "WITH added AS (" + write + ") SELECT id FROM added"
		}
		for id := 2; id < 100; id++ {
			err := applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
				nested := world.Start(func() error { return db.WithContext(ctx).Transaction(func(*gorm.DB) error { return world.ErrBoom }) })
				defer func() { <-nested }()
				return db.WithContext(ctx).Raw(write, id).Scan(new(int)).Error
			})
			require.Equal(w, err == nil, w.Rival.Take(&world.Counter{}, id).Error == nil, err)
		}
	}, testdb.Postgres, testdb.SQLite)
}

func TestNestedRollbackUndoesNoWriteOfAnotherGoroutinesOpenRows(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		db := w.Pool(applock.JoinContext())
		err := applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
			rows, err := db.WithContext(ctx).Raw("INSERT INTO counters VALUES (2, 0) RETURNING id").Rows()
			require.NoError(w, err)
			begun, read := make(chan struct{}), make(chan struct{})
			nested := world.Start(func() error {
				tx := db.WithContext(ctx).Begin()
				close(begun)
				<-read
				if tx.Error != nil { // a driver that has started the write refuses the savepoint
					return tx.Error
				}
				return tx.Rollback().Error
			})
			<-begun
			assert.True(w, rows.Next())
			assert.NoError(w, errors.Join(rows.Err(), rows.Close()))
			close(read)
			<-nested
			return nil
		})
		assert.Equal(w, err == nil, w.Rival.Take(&world.Counter{}, 2).Error == nil, err)
	}, testdb.SQLite)
}

func TestNestedRollbackBesideItsOwnGoroutinesRowsKeepsTheTransaction(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		db := w.Pool(applock.JoinContext())
		require.NoError(w, applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
			require.NoError(w, <-world.Start(func() error { return world.Increment(db.WithContext(ctx)) }))
			rows, err := db.WithContext(ctx).Raw("SELECT id FROM counters").Rows()
			require.NoError(w, err)
			assert.True(w, rows.Next())
			assert.ErrorIs(w, db.WithContext(ctx).Transaction(func(*gorm.DB) error { return world.ErrBoom }), world.ErrBoom)
			return errors.Join(rows.Err(), rows.Close())
		}))
		assert.Equal(w, 1, w.Total())
	}, testdb.SQLite)
}

func TestNestedBeginCommitsOnlyWhatItCommits(t *testing.T) {
	eachJoining(t, func(w *world.World) {
		require.NoError(w, applock.Run(w.Context(), w.DB, "a", func(ctx context.Context) error {
			tx := w.DB.WithContext(ctx).Begin()
			require.NoError(w, tx.Rollback().Error)
			assert.ErrorIs(w, tx.Create(&world.Counter{ID: 2}).Error, sql.ErrTxDone)
			assert.ErrorIs(w, tx.Take(&world.Counter{}).Error, sql.ErrTxDone)
			if !w.DB.PrepareStmt { // where GORM gives an empty Row, whose Scan panics
				assert.ErrorIs(w, tx.Raw("SELECT id FROM counters").Row().Scan(new(int)), sql.ErrTxDone)
			}
			return nil
		}))
		assert.ErrorIs(w, applock.Run(w.Context(), w.DB, "a", func(ctx context.Context) error {
			return w.DB.WithContext(ctx).Begin().Create(&world.Counter{ID: 3}).Error
		}), applock.ErrInvalid)
		assert.Equal(w, []int{1}, ids(w, w.Rival))
	})
}

func TestDetachHidesTheServicesOwnTransactionToo(t *testing.T) {
	world.Each(t, func(w *world.World) {
		bind := func(ctx context.Context, tx *gorm.DB) context.Context { return context.WithValue(ctx, ownTxKey{}, tx) }
		require.NoError(w, w.Pool(applock.BindContext(bind)).Transaction(func(tx *gorm.DB) error {
			return applock.Run(bind(w.Context(), tx), tx, "a", func(ctx context.Context) error {
				assert.Nil(w, applock.Detach(ctx).Value(ownTxKey{}))
				return nil
			})
		}))
	}, testdb.SQLite)
}

func TestIgnoredErrorBesideOtherGoroutinesReadsEndsNothing(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		db := w.Pool(applock.JoinContext())
		require.NoError(w, applock.Run(w.Context(), db, "a", func(ctx context.Context) error {
			world.InParallel(4, func(worker int) {
				for range 50 {
					if worker == 0 {
						assert.ErrorContains(w, add(ctx, db, 1), "Duplicate")
					} else {
						assert.NoError(w, db.WithContext(ctx).Raw("SELECT id FROM counters FOR UPDATE").Row().Scan(new(int)))
					}
				}
			})
			return world.Increment(db.WithContext(ctx))
		}))
		assert.Equal(w, 1, w.Total())
	}, testdb.MySQL)
}
