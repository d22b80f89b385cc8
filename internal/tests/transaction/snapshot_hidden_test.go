package transaction_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

func TestAllowStaleSnapshotEndsWithItsCall(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		require.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error {
			require.NoError(w, tx.Take(&world.Counter{}).Error)
			require.NoError(w, applock.WithAppLock(w.Rival, "a", world.Increment))
			require.NoError(w, applock.WithAppLock(tx, "a", world.Nothing, applock.AllowStaleSnapshot()))
			return applock.WithAppLock(tx, "a", world.Increment)
		}))
		assert.Equal(w, 2, w.Total())
	}, testdb.MySQL)
}

func TestLockAfterAWriteThatReadsSeesCurrentRows(t *testing.T) {
	for name, c := range map[string]struct{ program, write string }{
		"trigger": {
			"CREATE TRIGGER t BEFORE INSERT ON log FOR EACH ROW BEGIN DECLARE n int; SELECT COUNT(*) INTO n FROM other; SET NEW.id = n; END",
			"INSERT INTO log VALUES (1)",
		},
		"function": {
			"CREATE FUNCTION f() RETURNS int READS SQL DATA BEGIN DECLARE n int; SELECT COUNT(*) INTO n FROM other; RETURN n; END",
			"INSERT INTO log VALUES (f())",
		},
		"variable":      {"DO 0", "SET @n = (SELECT COUNT(*) FROM other)"},
		"insert select": {"DO 0", "INSERT INTO log SELECT id FROM other"},
		"subquery":      {"INSERT INTO log VALUES (1)", "UPDATE log SET id = (SELECT MAX(id) FROM other)"},
	} {
		t.Run(name, func(t *testing.T) {
			world.Each(t, func(w *world.World) {
				w.CreateCounter()
				for _, statement := range []string{"CREATE TABLE other (id int primary key)", "INSERT INTO other VALUES (1)", "CREATE TABLE log (id int)", c.program} {
					require.NoError(w, w.Rival.Exec(statement).Error)
				}
				require.NoError(w, applock.WithAppLock(w.DB, "a", func(tx *gorm.DB) error {
					require.NoError(w, tx.Exec(c.write).Error)
					require.NoError(w, applock.WithAppLock(w.Rival, "b", world.Increment))
					return applock.WithAppLock(tx, "b", func(tx *gorm.DB) error {
						require.NoError(w, tx.Take(&world.Counter{}).Error) // not only the first read is current
						return world.Increment(tx)
					})
				}))
				assert.Equal(w, 2, w.Total())
			}, testdb.MySQL)
		})
	}
}
