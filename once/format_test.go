package once_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/once"
)

// The files in testdata are tables and rows as the releases store them, with the dates moved back:
// v1 is 27e5a04, and v2 is ff9a79f. Never change them.
func TestStoredFormat(t *testing.T) { requireStoredFormat(t, "testdata/v1.") }

func TestStoredFormatV2(t *testing.T) { requireStoredFormat(t, "testdata/v2.") }

// Do must also write the same rows, as the release may run beside this one.
func requireStoredFormat(t *testing.T, release string) {
	type receipt struct {
		Total    int
		Currency string
	}
	results := []struct {
		op   once.Op
		want *receipt
	}{
		{once.Op{Resource: "invoice:481", ID: "finalize", Request: []byte("amount=1200")}, &receipt{1200, "EUR"}},
		{once.Op{Resource: "invoice:482", ID: "Void"}, nil},
	}
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		d.RunScript(t, release+string(d.Engine)+".sql")
		d.RunScript(t, release+"rows.sql")
		db := open(t, d)
		require.NoError(t, once.Migrate(db))
		stored := func() (rows []struct {
			OpKey, RequestHash, Result []byte
			Resource, OpID             string
		}) {
			require.NoError(t, db.Raw("SELECT op_key, resource, op_id, request_hash, result FROM applock_once ORDER BY op_key").Scan(&rows).Error)
			return rows
		}
		released := stored()

		for _, r := range results {
			got, replayed, err := once.Do(db, r.op, func(*gorm.DB) (*receipt, error) { return nil, errDeclined })
			require.NoError(t, err)
			require.True(t, replayed)
			require.Equal(t, r.want, got)

			r.op.Request = []byte("another")
			_, _, err = once.Do(db, r.op, func(*gorm.DB) (*receipt, error) { return nil, errDeclined })
			require.ErrorIs(t, err, once.ErrConflict)
		}
		deleted, err := once.Purge(db, time.Hour)
		require.NoError(t, err)
		require.EqualValues(t, len(results), deleted)

		for _, r := range results {
			_, _, err = once.Do(db, r.op, func(*gorm.DB) (*receipt, error) { return r.want, nil })
			require.NoError(t, err)
		}
		require.Equal(t, released, stored())

		// The time is UTC, and on SQLite it is compared as text.
		var recent int
		const spelling, margin = time.DateTime, 10 * time.Minute
		now := time.Now().UTC()
		between := "'" + now.Add(-margin).Format(spelling) + "' AND '" + now.Add(margin).Format(spelling) + "'"
		column := "created_at"
		if d.Engine == testdb.Postgres {
			column += " AT TIME ZONE 'UTC'"
		}
		require.NoError(t, db.Raw("SELECT COUNT(*) FROM applock_once WHERE "+column+" BETWEEN "+between).Scan(&recent).Error)
		require.Equal(t, len(results), recent)
	})
}
