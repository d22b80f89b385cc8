package testdb

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSnapshotVariable(t *testing.T) {
	for value, want := range map[string]string{"": "", "ON": "ON", "true": "ON", "1": "ON", " Yes ": "ON", "off": "OFF", "False": "OFF", "0": "OFF"} {
		t.Setenv(snapshotVariable, value)
		got, err := snapshotSetting(false)
		require.NoError(t, err, value)
		require.Equal(t, want, got, value)

		got, err = snapshotSetting(true)
		require.Empty(t, got, value)
		require.Equal(t, want == "OFF", err != nil, "%q on Babelfish", value)
	}
	t.Setenv(snapshotVariable, "maybe")
	_, err := snapshotSetting(false)
	require.ErrorContains(t, err, snapshotVariable+` is "maybe"`)
}

func TestDatabaseGetsTheSnapshotSetting(t *testing.T) {
	for value, want := range map[string]bool{"on": true, "off": false} {
		t.Run(value, func(t *testing.T) {
			if New(t, SQLServer).Babelfish {
				t.Skip("Babelfish has no such setting")
			}
			t.Setenv(snapshotVariable, value)
			var got bool
			db := New(t, SQLServer).Open(t)
			require.NoError(t, db.Raw("SELECT is_read_committed_snapshot_on FROM sys.databases WHERE name = DB_NAME()").Scan(&got).Error)
			require.Equal(t, want, got)
		})
	}
}
