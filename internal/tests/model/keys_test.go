package model_test

import (
	"database/sql"
	"fmt"
	"testing"

	"github.com/google/uuid"
	mssql "github.com/microsoft/go-mssqldb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

type folderFile struct {
	Name     string `gorm:"primaryKey;size:40"`
	FolderID int
}

func (folderFile) AppLocks() []applock.Template {
	return []applock.Template{{Name: "folder:{FolderID}"}, {Name: "file:{Name}"}}
}

func TestKeysThatShareANameAreTwoRows(t *testing.T) {
	world.Each(t, func(w *world.World) {
		collation := map[testdb.Engine]string{testdb.MySQL: "CHARACTER SET utf8mb4 COLLATE utf8mb4_bin", testdb.SQLServer: "COLLATE Latin1_General_BIN2"}[w.Engine]
		text := "varchar(40) "
		if w.Engine == testdb.SQLServer {
			text = "nvarchar(40) "
		}
		require.NoError(w, w.Rival.Exec("CREATE TABLE folder_files (name "+text+collation+" PRIMARY KEY, folder_id int)").Error)
		require.NoError(w, w.Unlocked().Create([]folderFile{{"caf\u00e9.txt", 1}, {"cafe\u0301.txt", 1}, {"other", 2}}).Error)
		wroteRows(w, 2, w.DB.Where("folder_id = 1").Delete(&folderFile{}))
		assert.Equal(w, 1, countWhere(w, &folderFile{}, "1 = 1"))
	})
}

type spelledKey struct {
	Code  string `gorm:"primaryKey"`
	Units int
}

func (spelledKey) AppLocks() []applock.Template { return []applock.Template{{Name: "code:{Code}"}} }

// spelledChild is the same table, named by a field outside its key.
type spelledChild spelledKey

func (spelledChild) TableName() string { return "spelled_keys" }

func (spelledChild) AppLocks() []applock.Template { return []applock.Template{{Name: "units:{Units}"}} }

func TestRecordLockFindsWhatFirstFinds(t *testing.T) {
	for name, c := range map[string]struct {
		key     string
		columns map[testdb.Engine]string
	}{
		"padded": {"ab", map[testdb.Engine]string{testdb.SQLite: "char(8)", testdb.Postgres: "char(8)", testdb.MySQL: "char(8)", testdb.SQLServer: "char(8)"}},
		"case-blind": {"AB", map[testdb.Engine]string{testdb.SQLite: "text COLLATE NOCASE", testdb.Postgres: "text COLLATE case_blind",
			testdb.MySQL: "varchar(8) CHARACTER SET utf8mb4 COLLATE utf8mb4_general_ci", testdb.SQLServer: "varchar(8) COLLATE Latin1_General_CI_AS"}},
	} {
		t.Run(name, func(t *testing.T) {
			world.Each(t, func(w *world.World) {
				if w.Engine == testdb.Postgres && name == "case-blind" {
					require.NoError(w, w.Rival.Exec("CREATE COLLATION case_blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false)").Error)
				}
				require.NoError(w, w.Rival.Exec("CREATE TABLE spelled_keys (code "+c.columns[w.Engine]+" PRIMARY KEY, units int)").Error)
				require.NoError(w, w.Rival.Exec("INSERT INTO spelled_keys VALUES ('ab', 5)").Error)
				want := spelledKey{Code: c.key}
				require.NoError(w, w.Open(w).First(&want).Error)

				got := spelledKey{Code: c.key}
				require.NoError(w, applock.WithRecordLock(w.DB, &got, func(tx *gorm.DB) error {
					assert.Equal(w, applock.Exclusive, w.Held(tx, applock.Name("code", want.Code)), "the stored spelling is locked")
					return nil
				}))
				assert.Equal(w, want, got)
				for _, record := range []any{&spelledChild{Code: c.key}, &spelledChild{c.key, 5}, &[]spelledChild{{Code: c.key}}, &[]spelledKey{{Code: c.key}}} {
					assert.NoError(w, applock.WithRecordLock(w.DB, record, world.Nothing), "%#v", record)
				}
				assert.NoError(w, w.DB.Transaction(func(tx *gorm.DB) error { return applock.WithRecordLock(tx, &spelledKey{Code: c.key}, world.Nothing) }))
				wroteRows(w, 1, w.DB.Model(&spelledKey{Code: c.key}).Update("units", 6))
				wroteRows(w, 1, w.DB.Where("units = 6").Delete(&spelledKey{}))
			})
		})
	}
}

type guidChild struct {
	ID       mssql.UniqueIdentifier
	ParentID mssql.NullUniqueIdentifier
}

func (guidChild) AppLocks() []applock.Template {
	return []applock.Template{{Name: "guid:{ID}"}, {Name: "guid:{ParentID}"}}
}

func TestNullableGUIDHasTheNameOfTheGUID(t *testing.T) {
	w, _ := world.Scripted(t, nil)
	const text = "01234567-89ab-cdef-0123-456789abcdef"
	var id mssql.UniqueIdentifier
	require.NoError(t, id.Scan(text))
	for _, parent := range []mssql.NullUniqueIdentifier{{UUID: id, Valid: true}, {}} {
		got, err := applock.NamesOf(w.DB, guidChild{id, parent})
		require.NoError(t, err)
		assert.Equal(t, []string{"guid:" + text}, got)
	}
	assert.Equal(t, "guid:"+text, applock.Name("guid", mssql.NullUniqueIdentifier{UUID: id, Valid: true}))
}

type guidKeyed struct {
	ID      uuid.UUID `gorm:"primaryKey;type:uniqueidentifier"`
	Balance int
}

func (guidKeyed) AppLocks() []applock.Template { return []applock.Template{{Name: "guid:{ID}"}} }

func TestUUIDInAUniqueidentifierColumnIsWrittenUnderItsName(t *testing.T) {
	world.Each(t, func(w *world.World) {
		id := uuid.MustParse("01234567-89ab-cdef-0123-456789abcdef")
		tableOfRows(w, []guidKeyed{{ID: id}})
		db, events := recordedPool(w)
		wroteRows(w, 1, db.Model(&guidKeyed{}).Where("balance = 0").Update("balance", 1))
		assert.Contains(w, events.Granted(), applock.Name("guid", id), "a write by key locks this name")
	}, testdb.SQLServer)
}

type regionalCode struct {
	Region string `gorm:"primaryKey;size:20"`
	Code   string `gorm:"primaryKey;size:20"`
	Owner  string `gorm:"size:20"`
	Units  int
}

func (regionalCode) AppLocks() []applock.Template {
	return []applock.Template{{Name: "code:{Region}:{Code}:{Owner}"}}
}

func TestManyTextKeysStayWithinSQLServersParameters(t *testing.T) {
	world.Each(t, func(w *world.World) {
		rows := make([]regionalCode, 700)
		for i := range rows {
			rows[i] = regionalCode{Region: fmt.Sprint("r'", i), Code: fmt.Sprint("c?", i), Owner: fmt.Sprint("o", i)}
		}
		tableOfRows(w, rows)
		log := newStatementLog()
		db := w.Configured(&gorm.Config{Logger: log})
		wroteRows(w, 700, db.Model(&regionalCode{}).Where("units = ?", 0).Update("units", 1))
		codes := make([]string, len(rows))
		for i, row := range rows {
			codes[i] = row.Code
		}
		wroteRows(w, 700, db.Model(&regionalCode{}).Where("code IN ?", codes).Update("units", 2))
		require.NoError(w, applock.WithRecordLock(db, &rows, world.Nothing))
		assert.Equal(w, 2, rows[699].Units)
		if w.Engine == testdb.SQLServer {
			assert.LessOrEqual(w, log.mostParameters, 2098, "sp_executesql takes two of the 2,100")
		}
	})
}

func TestSharedRecordLockIsNotStaleAtSnapshotLevel(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.SkipOnBabelfish("ignores table hints")
		require.NoError(w, w.Rival.Exec("ALTER DATABASE CURRENT SET ALLOW_SNAPSHOT_ISOLATION ON").Error)
		w.CreateModels()
		tx := w.Begin(w.DB, &sql.TxOptions{Isolation: sql.LevelSnapshot})
		require.NoError(w, tx.Take(&world.Line{}, 1).Error)
		wroteRows(w, 1, w.Rival.Model(&world.Line{ID: 1}).Update("amount", 11))
		reloaded := world.Line{ID: 1}
		if err := applock.WithRecordLock(tx, &reloaded, world.Nothing, applock.Shared); err != nil {
			assert.ErrorIs(w, err, applock.ErrStaleSnapshot)
		} else {
			assert.Equal(w, 11, reloaded.Amount)
		}
	}, testdb.SQLServer)
}
