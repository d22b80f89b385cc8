package once_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/locktest"
	"github.com/gorm-applock/applock/once"
)

var errDeclined = errors.New("declined")

func decline(tx *gorm.DB) (string, error) {
	note, err := effect("declined")(tx)
	return note, errors.Join(err, errDeclined)
}

func TestDuplicateReplays(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		op := once.Op{Resource: "invoice:481", ID: "finalize", Request: []byte("a")}
		requireRuns(t, db, op, "first")
		requireReplays(t, db, op, "first")
		requireReplays(t, db, op, "first", applock.Exclusive)
		requireReplays(t, db.Where("1 = 0").Table("effects"), op, "first")

		for _, op.Request = range [][]byte{[]byte("A"), nil} {
			_, _, err := once.Do(db, op, effect("other"))
			require.ErrorIs(t, err, once.ErrConflict)
		}
		require.EqualValues(t, 1, rows(t, db, "effects"))

		prepared := open(t, d, &gorm.Config{PrepareStmt: true})
		require.NoError(t, once.Migrate(prepared))
		requireRuns(t, prepared, once.Op{Resource: "r", ID: "prepared"}, "prepared")
		requireReplays(t, prepared, once.Op{Resource: "r", ID: "prepared", Request: []byte{}}, "prepared")
	})
}

func TestOperationsAreComparedByteForByte(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, long := prepare(t, d), strings.Repeat("x", 4095)
		ops := []once.Op{{Resource: "R", ID: "a"}, {Resource: "r ", ID: "a"}, {Resource: "ra", ID: "b"}, {Resource: long + "y", ID: "a"}}
		for _, id := range []string{"a", "A", "a ", "ab", "á", "a\u0301", "😀", "😁", "\x00", "\xff", "\xfe", `'; ? @p1 $1 {table} \`, long + "1", long + "2"} {
			ops = append(ops, once.Op{Resource: "r", ID: id})
		}
		for i, op := range ops {
			requireRuns(t, db, op, fmt.Sprint(i))
		}
		for i, op := range ops {
			requireReplays(t, db, op, fmt.Sprint(i))
		}
	})
}

func TestFirstCallerAndReplayGetEqualResults(t *testing.T) {
	type receipt struct {
		At     time.Time
		Extra  any
		Big    int64
		Text   string
		hidden int
	}
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, text := prepare(t, d), strings.Repeat("\x00😀", 20_000)
		fn := func(*gorm.DB) (receipt, error) { return receipt{time.Now(), 7, math.MaxInt64, text, 1}, nil }
		first, _, err := once.Do(db, finalize, fn)
		require.NoError(t, err)
		again, _, err := once.Do(db, finalize, fn)
		require.NoError(t, err)
		require.Equal(t, first, again)
		require.Equal(t, receipt{first.At, 7.0, math.MaxInt64, text, 0}, again)

		for _, want := range []bool{false, true} {
			got, replayed, err := once.Do(db, once.Op{Resource: "r", ID: "nil"}, func(*gorm.DB) (*receipt, error) { return nil, nil })
			require.NoError(t, err)
			require.Nil(t, got)
			require.Equal(t, want, replayed)
		}

		_, _, err = once.Do(db, finalize, effect("another type"))
		require.ErrorContains(t, err, "decode the result")
		require.Zero(t, rows(t, db, "effects"))
	})
}

func TestFailureIsNotRecorded(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		got, _, err := once.Do(db, finalize, decline)
		require.ErrorIs(t, err, errDeclined)
		require.Empty(t, got)

		require.PanicsWithValue(t, "boom", func() {
			_, _, _ = once.Do(db, finalize, func(tx *gorm.DB) (string, error) {
				_, _ = effect("panic")(tx)
				panic("boom")
			})
		})

		_, _, err = once.Do(db, finalize, func(tx *gorm.DB) (float64, error) {
			_, err := effect("NaN")(tx)
			return math.NaN(), err
		})
		require.ErrorContains(t, err, "encode the result")

		_, _, err = once.Do(db, finalize, func(tx *gorm.DB) (fmt.Stringer, error) {
			_, err := effect("interface")(tx)
			return time.Second, err
		})
		require.ErrorContains(t, err, "decode the result")

		_, _, err = once.Do(db, finalize, func(tx *gorm.DB) (string, error) {
			require.NoError(t, tx.Exec("DELETE FROM applock_once").Error)
			return effect("no record")(tx)
		})
		require.ErrorContains(t, err, "deleted while fn ran")

		require.Zero(t, rows(t, db, "effects"))
		requireRuns(t, db, finalize, "at last")
	})
}

func TestContextEndingInFnIsErrCanceled(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		_, _, err := once.Do(db.WithContext(ctx), finalize, func(tx *gorm.DB) (string, error) {
			defer cancel()
			return effect("late")(tx)
		})
		require.ErrorIs(t, err, applock.ErrCanceled)
		require.ErrorIs(t, err, context.Canceled)
		require.Zero(t, rows(t, db, "effects"))
		requireRuns(t, db, finalize, "in time")
	})
}

func TestRetryStartsAfresh(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db, tries := prepare(t, d), 0
		got, replayed, err := once.Do(db, finalize, func(*gorm.DB) (int, error) {
			if tries++; tries == 1 {
				return tries, applock.ErrDeadlock
			}
			return tries, nil
		}, applock.Retry(1))
		require.NoError(t, err)
		require.False(t, replayed)
		require.Equal(t, 2, got)
	})
}

func TestBadInput(t *testing.T) {
	d := testdb.New(t, testdb.SQLite)
	db := prepare(t, d)
	do := func(db *gorm.DB, op once.Op, opts ...applock.Option) error {
		_, _, err := once.Do(db, op, effect("bad"), opts...)
		return err
	}
	_, _, nilFunc := once.Do[int](db, finalize, nil)
	_, zeroAge := once.Purge(db, 0)
	for cause, err := range map[string]error{
		"ID is empty":       do(db, once.Op{Resource: "r"}),
		"4097 bytes":        do(db, once.Op{Resource: "r", ID: strings.Repeat("x", 4097)}),
		"Resource is empty": do(db, once.Op{ID: "a"}),
		"Shared":            do(db, finalize, applock.Shared),
		"not open":          do(nil, finalize),
		"fn is nil":         nilFunc,
		"positive age":      zeroAge,
	} {
		require.ErrorIs(t, err, applock.ErrInvalid, cause)
		require.ErrorContains(t, err, cause)
	}
	require.ErrorIs(t, do(d.Open(t), finalize), applock.ErrNotInstalled)

	_, _, err := once.DoIn(db, "not_migrated", finalize, effect("bad"))
	require.ErrorContains(t, err, "not_migrated")
	require.NoError(t, do(db.Session(&gorm.Session{DryRun: true}), finalize))
	require.Zero(t, rows(t, db, "effects")+rows(t, db, once.DefaultTable))
}

func TestNestedDo(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		kept, failed := once.Op{Resource: finalize.Resource, ID: "kept"}, once.Op{Resource: "invoice:482", ID: "failed"}
		_, _, err := once.Do(db, finalize, func(tx *gorm.DB) (string, error) {
			requireRuns(t, tx, kept, "kept")
			requireReplays(t, tx, kept, "kept")
			_, _, err := once.Do(tx, failed, decline)
			require.ErrorIs(t, err, errDeclined)
			_, _, err = once.Do(tx, finalize, effect("itself"))
			require.ErrorIs(t, err, applock.ErrInvalid)
			return "outer", nil
		})
		require.NoError(t, err)
		require.EqualValues(t, 1, rows(t, db, "effects"))
		requireReplays(t, db, finalize, "outer")
		requireReplays(t, db, kept, "kept")
		requireRuns(t, db, failed, "second try")
	})
}

func TestRecordSharesTheCallersTransaction(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		require.ErrorIs(t, db.Transaction(func(tx *gorm.DB) error {
			requireRuns(t, tx, finalize, "rolled back")
			return errDeclined
		}), errDeclined)

		// With no savepoint to undo it, a failure must still not use up the ID.
		require.NoError(t, db.Session(&gorm.Session{DisableNestedTransaction: true}).Transaction(func(tx *gorm.DB) error {
			_, _, err := once.Do(tx, finalize, decline)
			require.ErrorIs(t, err, errDeclined)
			return nil
		}))
		requireRuns(t, db, finalize, "committed")
	})
}

func TestOlderSnapshotNeverRunsADuplicate(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		level := map[testdb.Engine]sql.IsolationLevel{testdb.Postgres: sql.LevelRepeatableRead, testdb.MySQL: sql.LevelRepeatableRead, testdb.SQLServer: sql.LevelSnapshot}[d.Engine]
		if d.Engine == testdb.SQLServer && !d.Babelfish {
			require.NoError(t, db.Exec("ALTER DATABASE CURRENT SET ALLOW_SNAPSHOT_ISOLATION ON").Error)
		}
		tx := db.Begin(&sql.TxOptions{Isolation: level})
		defer tx.Rollback()
		require.Zero(t, rows(t, tx, once.DefaultTable))
		requireRuns(t, db, finalize, "first")
		require.Zero(t, rows(t, tx, once.DefaultTable), "the snapshot is older than the record")

		got, _, err := once.Do(tx, finalize, func(*gorm.DB) (string, error) {
			t.Error("fn ran again")
			return "", nil
		}, applock.AllowStaleSnapshot())
		if err != nil {
			require.ErrorIs(t, err, applock.ErrStaleSnapshot)
			if d.Engine == testdb.MySQL {
				require.ErrorContains(t, err, "Error 1020", "only MariaDB's snapshot isolation prevents a current read")
			}
		} else {
			require.Equal(t, "first", got)
		}
	})
}

func TestUnrelatedOperationsDoNotWait(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		db := prepare(t, d).WithContext(ctx)
		var opts []applock.Option
		if d.Engine != testdb.Postgres && !d.Babelfish {
			opts = append(opts, applock.Isolation(sql.LevelSerializable)) // the level that locks most gaps
		}
		// In an empty table all keys share one gap.
		var running []func()
		for i := range 4 {
			running = append(running, hold(t, db, once.Op{Resource: fmt.Sprint("invoice:", i), ID: "a"}, opts...))
		}
		for _, finish := range running {
			finish()
		}
	}, servers...)
}

func TestPrincipalDoesNotScopeRecords(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		requireRuns(t, db, finalize, "first")
		requireReplays(t, db, finalize, "first", applock.Principal("dbo"))
	})
}

func TestPeekDoesNotWait(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		db := prepare(t, d).WithContext(ctx)
		finish := hold(t, db, finalize)
		_, found, err := once.Peek[string](db, once.DefaultTable, finalize)
		require.NoError(t, err)
		require.False(t, found)
		finish()

		defer hold(t, db, once.Op{Resource: finalize.Resource, ID: "another"})()
		got, found, err := once.Peek[string](db, once.DefaultTable, finalize)
		require.NoError(t, err)
		require.True(t, found)
		require.Equal(t, "held", got)

		_, _, err = once.Peek[string](db, once.DefaultTable, once.Op{Resource: finalize.Resource, ID: finalize.ID, Request: []byte("other")})
		require.ErrorIs(t, err, once.ErrConflict)
		require.ErrorIs(t, db.Transaction(func(tx *gorm.DB) error {
			_, _, err := once.Peek[string](tx, once.DefaultTable, finalize)
			return err
		}), applock.ErrUnsupported)
	})
}

func TestRetryAfterUnknownCommit(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		direct := prepare(t, d)
		proxied, proxy := d.Proxied(t)
		db := open(t, proxied)
		for _, committed := range []bool{true, false} {
			op := once.Op{Resource: "invoice:481", ID: fmt.Sprint(committed)}
			cut := proxy.CutAtCommit(committed)
			_, _, err := once.Do(db, op, effect("first"))
			require.ErrorIs(t, err, applock.ErrCommitUnknown)
			<-cut
			if committed {
				requireReplays(t, db, op, "first")
			} else {
				requireRuns(t, db, op, "second")
			}
		}
		require.EqualValues(t, 2, rows(t, direct, "effects"))
	}, servers...)
}

func TestEverythingGoesToTheSource(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		locktest.Skip(t, d, "is not on the source")
		// The default pool and the replica have no tables, so a stray statement fails.
		empty := testdb.New(t, d.Engine)
		db := open(t, empty)
		require.NoError(t, db.Use(dbresolver.Register(dbresolver.Config{
			Sources:  []gorm.Dialector{d.Dialector()},
			Replicas: []gorm.Dialector{empty.Dialector()},
		})))
		require.NoError(t, once.Migrate(db))
		require.NoError(t, db.Exec("CREATE TABLE effects (note varchar(64))").Error)
		requireRuns(t, db, finalize, "first")
		requireReplays(t, db, finalize, "first")
		_, found, err := once.Peek[string](db, once.DefaultTable, finalize)
		require.NoError(t, err)
		require.True(t, found)

		source := d.Open(t)
		backdate(t, source)
		deleted, err := once.Purge(db, time.Hour)
		require.NoError(t, err)
		require.EqualValues(t, 1, deleted)
		require.False(t, empty.Open(t).Migrator().HasTable(string(once.DefaultTable)))
	})
}
