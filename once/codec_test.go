package once_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/once"
)

// raw stores a string's bytes, which JSON would change if they are not UTF-8.
var raw = once.Codec[string]{
	Encode: func(s string) ([]byte, error) { return []byte(s), nil },
	Decode: func(b []byte) (string, error) { return string(b), nil },
}

func returning(result string) func(*gorm.DB) (string, error) {
	return func(*gorm.DB) (string, error) { return result, nil }
}

func TestCodec(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		db := prepare(t, d)
		for id, want := range map[string]string{"bytes": "\x00\xff\x00", "empty": "", "looks like JSON": `"a"`} {
			op := once.Op{Resource: "r", ID: id}
			for call, result := range []string{want, "duplicate"} {
				got, replayed, err := once.DoWith(db, once.DefaultTable, op, raw, returning(result))
				require.NoError(t, err)
				require.Equal(t, call > 0, replayed)
				require.Equal(t, want, got)
			}
			got, found, err := once.PeekWith(db, once.DefaultTable, op, raw)
			require.NoError(t, err)
			require.True(t, found)
			require.Equal(t, want, got)
			_, _, err = once.Do(db, op, effect("duplicate"))
			require.ErrorContains(t, err, "stored with a Codec")
		}

		requireRuns(t, db, finalize, "from before the codec")
		got, _, err := once.DoWith(db, once.DefaultTable, finalize, raw, returning("duplicate"))
		require.NoError(t, err)
		require.Equal(t, "from before the codec", got)
	})
}

func TestFailedCodecRollsBack(t *testing.T) {
	db := prepare(t, testdb.New(t, testdb.SQLite))
	for _, c := range []struct {
		codec once.Codec[string]
		want  error
	}{
		{once.Codec[string]{Encode: func(string) ([]byte, error) { return nil, errDeclined }, Decode: raw.Decode}, errDeclined},
		{once.Codec[string]{Encode: raw.Encode, Decode: func([]byte) (string, error) { return "", errDeclined }}, errDeclined},
		{once.Codec[string]{Encode: raw.Encode}, applock.ErrInvalid},
		{once.Codec[string]{Decode: raw.Decode}, applock.ErrInvalid},
	} {
		_, _, err := once.DoWith(db, once.DefaultTable, finalize, c.codec, effect("first"))
		require.ErrorIs(t, err, c.want)
	}
	require.Zero(t, rows(t, db, "effects")+rows(t, db, once.DefaultTable))
}
