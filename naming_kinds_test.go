package applock_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"flag"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5/pgtype"
	mssql "github.com/microsoft/go-mssqldb"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
)

// .ci/api-record compiles this file alone against a release, so it uses only what v0.1.0 has.

var recordNames = flag.String("record-names", "", "write the lock names that this code gives to a file")

// nameSources each give lock names by a label.
var nameSources = map[string]func(*testing.T) map[string]string{
	"part":           namesOfParts,
	"field/sqlite":   func(t *testing.T) map[string]string { return namesOfFields(t, testdb.SQLite) },
	"field/postgres": func(t *testing.T) map[string]string { return namesOfFields(t, testdb.Postgres) },
	"field/mysql":    func(t *testing.T) map[string]string { return namesOfFields(t, testdb.MySQL) },
	"key/postgres":   postgresKeys,
	"key/mysql":      mysqlKeys,
	"key/sqlserver":  sqlServerKeys,
}

func TestRecordNames(t *testing.T) {
	if *recordNames == "" {
		t.Skip("only for .ci/api-record")
	}
	var lines []byte
	for source, names := range nameSources {
		for label, name := range names(t) {
			lines = fmt.Appendf(lines, "%s\t%s\t%+q\n", source, label, name)
		}
	}
	require.NoError(t, os.WriteFile(*recordNames, lines, 0o644))
}

type (
	namedText  string
	namedInt   int32
	namedBytes []byte
	// weekday has a String method, which a name must not use.
	weekday int
	// cents has a Value method on its pointer.
	cents struct{ amount int64 }
	// binaryUUID is stored as 16 bytes, and upperUUID as text in upper case.
	binaryUUID uuid.UUID
	upperUUID  uuid.UUID
	// ulid has 16 bytes, but its String is not shaped like a UUID.
	ulid [16]byte
	// nullBinaryUUID is a service's own nullable type.
	nullBinaryUUID struct {
		UUID  uuid.UUID
		Valid bool
	}
)

func (weekday) String() string                        { return "Monday" }
func (c *cents) Value() (driver.Value, error)         { return c.amount, nil }
func (u binaryUUID) String() string                   { return uuid.UUID(u).String() }
func (u binaryUUID) Value() (driver.Value, error)     { return u[:], nil }
func (u *binaryUUID) Scan(src any) error              { return (*uuid.UUID)(u).Scan(src) }
func (u upperUUID) String() string                    { return strings.ToUpper(uuid.UUID(u).String()) }
func (u upperUUID) Value() (driver.Value, error)      { return u.String(), nil }
func (u *upperUUID) Scan(src any) error               { return (*uuid.UUID)(u).Scan(src) }
func (ulid) String() string                           { return "014D2PF2DBSQQG28T5CY4TQKFF" }
func (u ulid) Value() (driver.Value, error)           { return u[:], nil }
func (u *ulid) Scan(src any) error                    { return (*uuid.UUID)(u).Scan(src) }
func (n nullBinaryUUID) Value() (driver.Value, error) { return n.UUID[:], nil }

func (n *nullBinaryUUID) Scan(src any) error {
	n.Valid = src != nil
	return n.UUID.Scan(src)
}

// kind is a value, and a record that has it in a field, if a table can store it.
type kind struct{ part, record any }

type (
	textField[T any] struct {
		ID    int `gorm:"primaryKey;autoIncrement:false"`
		Field T   `gorm:"type:text"`
	}
	intField[T any] struct {
		ID    int `gorm:"primaryKey;autoIncrement:false"`
		Field T   `gorm:"type:bigint"`
	}
	bytesField[T any] struct {
		ID    int `gorm:"primaryKey;autoIncrement:false"`
		Field T   `gorm:"type:bytes"`
	}
	uuidField[T any] struct {
		ID    int `gorm:"primaryKey;autoIncrement:false"`
		Field T   `gorm:"type:uuid"`
	}
)

var fieldTemplate = []applock.Template{{Name: "k:{Field}"}}

func (textField[T]) AppLocks() []applock.Template  { return fieldTemplate }
func (intField[T]) AppLocks() []applock.Template   { return fieldTemplate }
func (bytesField[T]) AppLocks() []applock.Template { return fieldTemplate }
func (uuidField[T]) AppLocks() []applock.Template  { return fieldTemplate }

func (textField[T]) TableName() string  { return "texts" }
func (intField[T]) TableName() string   { return "ints" }
func (bytesField[T]) TableName() string { return "blobs" }
func (uuidField[T]) TableName() string  { return "uuids" }

func inText[T any](v T) kind  { return kind{v, &textField[T]{1, v}} }
func inInt[T any](v T) kind   { return kind{v, &intField[T]{1, v}} }
func inBytes[T any](v T) kind { return kind{v, &bytesField[T]{1, v}} }
func inUUID[T any](v T) kind  { return kind{v, &uuidField[T]{1, v}} }

func valid[T any](v T) sql.Null[T] { return sql.Null[T]{V: v, Valid: true} }

func kinds() map[string]kind {
	id, text, number := uuid.MustParse("01234567-89ab-cdef-0123-456789abcdef"), "a:b", 481
	pointer := &number
	return map[string]kind{
		"string":              inText("Invoice 481 "),
		"string, empty":       inText(""),
		"string, escaped":     inText("100%:a%3A{b}"),
		"string, NFD":         inText("e\u0301"),
		"string, not in BMP":  inText("🔒"),
		"string, uuid column": inUUID(strings.ToUpper(id.String())),
		"*string":             inText(&text),
		"named string":        inText(namedText(text)),
		"sql.NullString":      inText(sql.NullString{String: text, Valid: true}),
		"sql.Null[string]":    inText(valid(text)),

		"int":                  inInt(number),
		"int, zero":            inInt(0),
		"int8":                 inInt(int8(-128)),
		"int16":                inInt(int16(-481)),
		"int32":                inInt('é'),
		"int64":                inInt(int64(-1 << 63)),
		"uint":                 inInt(uint(481)),
		"uint8":                inInt(byte('a')),
		"uint16":               inInt(uint16(1<<16 - 1)),
		"uint32":               inInt(uint32(1<<32 - 1)),
		"uint64":               inInt(uint64(1<<63 - 1)),
		"uint64, largest":      {part: uint64(1<<64 - 1)},
		"*int":                 inInt(pointer),
		"**int":                {part: &pointer},
		"named int":            inInt(namedInt(481)),
		"int with String":      inInt(weekday(1)),
		"sql.NullByte":         inInt(sql.NullByte{Byte: 7, Valid: true}),
		"sql.NullInt16":        inInt(sql.NullInt16{Int16: 481, Valid: true}),
		"sql.NullInt32":        inInt(sql.NullInt32{Int32: 481, Valid: true}),
		"sql.NullInt64":        inInt(sql.NullInt64{Int64: 481, Valid: true}),
		"sql.Null[int]":        inInt(valid(number)),
		"Valuer on pointer":    {part: cents{481}},
		"pointer to a Valuer":  {part: &cents{481}},
		"[]byte":               inBytes([]byte{0, ':', 0xAB}),
		"named []byte":         inBytes(namedBytes{0, 0xAB}),
		"sql.Null[[]byte]":     inBytes(valid([]byte{0, 0xAB})),
		"16 bytes, not a UUID": inBytes(ulid(id)),
		"sql.Null[not a UUID]": inBytes(valid(ulid(id))),

		"uuid.UUID":                        inUUID(id),
		"uuid.UUID, text column":           inText(id),
		"*uuid.UUID":                       inUUID(&id),
		"uuid.NullUUID":                    inUUID(uuid.NullUUID{UUID: id, Valid: true}),
		"sql.Null[uuid.UUID]":              inUUID(valid(id)),
		"pgtype.UUID":                      {part: pgtype.UUID{Bytes: id, Valid: true}},
		"binary UUID":                      inBytes(binaryUUID(id)),
		"sql.Null[binary UUID]":            inBytes(valid(binaryUUID(id))),
		"own nullable binary UUID":         inBytes(nullBinaryUUID{id, true}),
		"upper-case UUID":                  inText(upperUUID(id)),
		"sql.Null[upper-case UUID]":        inText(valid(upperUUID(id))),
		"mssql.UniqueIdentifier":           inBytes(mssql.UniqueIdentifier(id)),
		"sql.Null[mssql.UniqueIdentifier]": inBytes(valid(mssql.UniqueIdentifier(id))),
		"mssql.NullUniqueIdentifier":       inBytes(mssql.NullUniqueIdentifier{UUID: mssql.UniqueIdentifier(id), Valid: true}),
	}
}

func namesOfParts(*testing.T) map[string]string {
	names := map[string]string{"no part": applock.Name("a:b%"), "several": applock.Name("tenant", 7, "", "x")}
	for label, k := range kinds() {
		names[label] = applock.Name("k", k.part)
	}
	return names
}

// grants keeps the names that were granted.
type grants struct{ names []string }

func (g *grants) Observe(_ context.Context, e applock.Event) {
	if e.Kind == applock.EventResult && e.Err == nil {
		for _, l := range e.Locks {
			g.names = append(g.names, l.Resource)
		}
	}
}

func openWithPlugin(t *testing.T, d *testdb.Database, opts ...applock.Option) *gorm.DB {
	db := d.Open(t)
	require.NoError(t, db.Use(applock.New(append(opts, applock.Timeout(applock.Forever))...)))
	return db
}

// namesOfFields has the name of each kind twice: as a statement gives it, and as the table does.
func namesOfFields(t *testing.T, e testdb.Engine) map[string]string {
	granted := &grants{}
	db := openWithPlugin(t, testdb.New(t, e), applock.Observe(granted))
	columns := map[string]string{"texts": "text", "ints": "bigint", "blobs": "blob", "uuids": "char(36)"}
	if e == testdb.Postgres {
		columns["blobs"], columns["uuids"] = "bytea", "uuid"
	}
	for table, column := range columns {
		require.NoError(t, db.Exec("CREATE TABLE "+table+" (id int PRIMARY KEY, field "+column+")").Error)
	}
	names := map[string]string{}
	keep := func(label string, write *gorm.DB) {
		require.NoError(t, write.Error, label)
		names[label], granted.names = strings.Join(granted.names, "|"), nil
	}
	for label, k := range kinds() {
		if k.record != nil {
			keep(label+", written", db.Create(k.record))
			keep(label+", stored", db.Where("id > 0").Delete(reflect.New(reflect.TypeOf(k.record).Elem()).Interface()))
		}
	}
	return names
}

// serverKeys calls key while each of some names is held.
func serverKeys(t *testing.T, db *gorm.DB, key func(tx *gorm.DB) string) map[string]string {
	keys := map[string]string{}
	for label, name := range map[string]string{
		"ASCII": "invoice:481", "case and spaces": " Invoice:481 ", "not ASCII": "Straße:é🔒", "NFD": "e\u0301",
		"255 units": strings.Repeat("é", 255), "256 units": strings.Repeat("a", 256), "split surrogate pair": strings.Repeat("🔒", 128),
		"4096 bytes": strings.Repeat("a", 4096), "slot 2": "export:%slot2", "fence": "export:%fence",
	} {
		for _, principal := range []string{"public", "dbo"} {
			require.NoError(t, applock.WithAppLock(db, name, func(tx *gorm.DB) error {
				keys[label+", "+principal] = key(tx)
				return nil
			}, applock.Principal(principal)))
		}
	}
	return keys
}

func postgresKeys(t *testing.T) map[string]string {
	return serverKeys(t, openWithPlugin(t, testdb.New(t, testdb.Postgres)), func(tx *gorm.DB) string {
		var keys []int64
		require.NoError(t, tx.Raw("SELECT classid::bigint << 32 | objid::bigint FROM pg_locks "+
			"WHERE locktype = 'advisory' AND objsubid = 1 AND pid = pg_backend_pid()").Scan(&keys).Error)
		require.Len(t, keys, 1)
		return strconv.FormatInt(keys[0], 10)
	})
}

// MySQL does not list its locks, so the key is the one in the traced SQL that the server says is held.
func mysqlKeys(t *testing.T) map[string]string {
	d := testdb.New(t, testdb.MySQL)
	// The key depends on the database's name, and every server has this one.
	fixed := &testdb.Database{Engine: d.Engine, DSN: regexp.MustCompile(`/applock_\w+`).ReplaceAllString(d.DSN, "/information_schema")}
	log := &lastHashes{Interface: logger.Discard}
	return serverKeys(t, openWithPlugin(t, fixed).Session(&gorm.Session{Logger: log}), func(tx *gorm.DB) string {
		for _, hash := range log.hashes {
			var held bool
			require.NoError(t, tx.Raw("SELECT IS_USED_LOCK(?) <=> CONNECTION_ID()", hash).Scan(&held).Error)
			if held {
				return hash
			}
		}
		return "not held"
	})
}

// lastHashes keeps the SHA-256 hashes in the last statement that took a lock.
type lastHashes struct {
	logger.Interface
	hashes []string
}

func (l *lastHashes) Trace(_ context.Context, _ time.Time, statement func() (string, int64), _ error) {
	if text, _ := statement(); strings.Contains(text, "GET_LOCK") {
		l.hashes = regexp.MustCompile(`[0-9a-f]{64}`).FindAllString(text, -1)
	}
}

// sqlServerKeys reads the principal and the resource as the driver sends them.
func sqlServerKeys(t *testing.T) map[string]string {
	var sent atomic.Value
	peer := tdspeer.Start(t, func(r tdspeer.Request) tdspeer.Reply {
		if !strings.Contains(r.SQL, "sp_getapplock") {
			return tdspeer.Reply{}
		}
		sent.Store(r.Params["p1"])
		return tdspeer.Reply{Out: map[string]any{"code": 0, "at": 0}}
	})
	return serverKeys(t, openWithPlugin(t, &testdb.Database{Engine: testdb.SQLServer, DSN: peer.DSN()}), func(*gorm.DB) string {
		const modeAndCount = 2
		return strings.TrimRight(sent.Load().(string), " ")[modeAndCount:]
	})
}
