package applock_test

import (
	"database/sql"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	mssql "github.com/microsoft/go-mssqldb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/unicode/norm"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

type status string

func TestName(t *testing.T) {
	const spelled = "6f9619ff-8b86-d011-b42d-00c04fc964ff"
	id := uuid.MustParse(spelled)
	for want, parts := range map[string][]any{
		"invoice":                                  nil,
		"invoice:a%3Ab:481":                        {"a:b", 481},
		"invoice:100%25::é":                        {status("100%"), "", "e\u0301"},
		"invoice:-7:18446744073709551615":          {int8(-7), uint64(1<<64 - 1)},
		"invoice:7:7:x:00ff":                       {world.Ptr(world.Ptr(7)), sql.NullInt64{Int64: 7, Valid: true}, &sql.Null[string]{V: "x", Valid: true}, []byte{0, 255}},
		"invoice" + strings.Repeat(":"+spelled, 4): {id, &id, mssql.UniqueIdentifier(id), uuid.NullUUID{UUID: id, Valid: true}},
	} {
		assert.Equal(t, want, applock.Name("invoice", parts...))
	}
}

func TestNameOfAnUnusablePartIsRefusedWithTheReason(t *testing.T) {
	w, _ := world.Scripted(t, nil)
	for reason, parts := range map[string][]any{
		"nil or NULL": {nil, (*int)(nil), sql.NullInt64{}},
		"bool":        {true},
		"float64":     {1.5},
		"time.Time":   {time.Now(), sql.NullTime{Valid: true}},
		"Counter":     {world.Counter{}},
		"[16]uint8":   {[16]byte{}},
	} {
		for _, part := range parts {
			err := applock.WithAppLock(w.DB, "prefix:"+applock.Name("invoice", 1, part), w.MustNotRun)
			assert.ErrorIs(t, err, applock.ErrInvalid)
			assert.ErrorContains(t, err, "part 2")
			assert.ErrorContains(t, err, reason)
		}
	}
}

func FuzzName(f *testing.F) {
	f.Add("a:b", "c", "a", "b:c")
	f.Add("%3A", "", ":", "")
	f.Add("é", "\xff", "e\u0301", "\xff")
	f.Fuzz(func(t *testing.T, a, b, c, d string) {
		same := norm.NFC.String(a) == norm.NFC.String(c) && norm.NFC.String(b) == norm.NFC.String(d)
		assert.Equal(t, same, applock.Name(a, b) == applock.Name(c, d))
		assert.Equal(t, 1, strings.Count(applock.Name(a, b), ":"))
	})
}

// Other programs, and other versions of this one, take the same locks by these formats.
func TestServerSideNames(t *testing.T) {
	type queries = map[testdb.Engine]string
	vectors := []struct {
		name, principal string
		isHeld          queries
	}{
		{"invoice:481", "public", queries{
			testdb.Postgres: "SELECT NOT pg_try_advisory_xact_lock(-434184930257367911)",
			testdb.MySQL:    "SELECT IS_USED_LOCK(SHA2(CONCAT(DATABASE(), CHAR(0), 'public', CHAR(0), 'invoice:481'), 256)) IS NOT NULL",
			testdb.SQLServer: "BEGIN TRANSACTION; DECLARE @free int = APPLOCK_TEST('public', 'invoice:481', 'Exclusive', 'Transaction'); " +
				"COMMIT; SELECT 1 - @free",
		}},
		{"Straße:é", "dbo", queries{
			testdb.Postgres: "SELECT NOT pg_try_advisory_xact_lock(-7486155581217301718)",
			testdb.MySQL:    "SELECT IS_USED_LOCK(SHA2(CONCAT(DATABASE(), CHAR(0), 'dbo', CHAR(0), x'53747261c39f653ac3a9'), 256)) IS NOT NULL",
			testdb.SQLServer: "BEGIN TRANSACTION; DECLARE @free int = APPLOCK_TEST('dbo', N'Straße:é', 'Exclusive', 'Transaction'); " +
				"COMMIT; SELECT 1 - @free",
		}},
	}
	world.Each(t, func(w *world.World) {
		for _, v := range vectors {
			check := func(want bool) {
				var held bool
				require.NoError(w, world.SQLDB(w, w.Rival).QueryRow(v.isHeld[w.Engine]).Scan(&held))
				assert.Equal(w, want, held, v.name)
			}
			require.NoError(w, applock.WithAppLock(w.DB, v.name, func(*gorm.DB) error {
				check(true)
				return nil
			}, applock.Principal(v.principal)))
			check(false)
		}
	}, world.Servers...)
}
