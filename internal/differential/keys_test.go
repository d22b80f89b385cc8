package differential

import (
	"strings"
	"time"

	"github.com/google/uuid"
	mssql "github.com/microsoft/go-mssqldb"
)

// keyKind is a key column and the values that statements give for it.
type keyKind struct {
	// The column's type on each engine; empty where it has none.
	sqlite, postgres, mysql, sqlserver string

	values            []any
	generated, padded bool
}

// firstGenerated is where generated keys start. Statements give smaller ones.
const firstGenerated = 1000

var (
	integerKey = keyKind{sqlite: "integer", postgres: "bigint", mysql: "bigint", sqlserver: "bigint", generated: true,
		values: each(func(n int64) any { return n }, 1, 2, 3, 9, 10, 11, 12, 20, 21, 99)}

	texts = each(func(s string) any { return s }, "caf\u00e9", "cafe\u0301", "ab", "AB", "ab ", "a:b", "a%3Ab", "7", "07", "it's?", "Z", `a\"b,{}`)

	textKey      = keyKind{sqlite: "text", postgres: "text", mysql: "varchar(20) COLLATE utf8mb4_bin", sqlserver: "nvarchar(20) COLLATE Latin1_General_BIN2", values: texts}
	caseBlindKey = keyKind{sqlite: "text COLLATE NOCASE", postgres: "text COLLATE case_blind", mysql: "varchar(20) COLLATE utf8mb4_general_ci", sqlserver: "nvarchar(20)", values: texts}
	paddedKey    = keyKind{sqlite: "text COLLATE RTRIM", postgres: "char(8)", mysql: "char(8) COLLATE utf8mb4_bin", sqlserver: "nchar(8) COLLATE Latin1_General_BIN2", values: texts, padded: true}

	uuidKey       = keyKind{sqlite: "text", postgres: "uuid", mysql: "char(36)", sqlserver: "nvarchar(36)", values: uuids(func(id uuid.UUID) any { return id })}
	nativeUUIDKey = keyKind{postgres: "uuid", sqlserver: "uniqueidentifier", values: uuidKey.values}
	guidKey       = keyKind{sqlserver: "uniqueidentifier", values: uuids(func(id uuid.UUID) any {
		return mssql.NullUniqueIdentifier{UUID: mssql.UniqueIdentifier(id), Valid: true}
	})}
	uuidTextKey = keyKind{postgres: "uuid", values: uuids(func(id uuid.UUID) any {
		if id[0]%2 == 0 {
			return uuidText(strings.ToUpper(id.String()))
		}
		return uuidText(id.String())
	})}

	bytesKey = keyKind{sqlite: "blob", postgres: "bytea", mysql: "varbinary(8)", sqlserver: "varbinary(8)",
		values: each(func(s string) any { return []byte(s) }, "a", "A", "a\x00b", "\xff", "\xfe", "\xc3\xa9", "61", "'", "?", `\x`)}

	now     = time.Date(2024, 5, 6, 7, 8, 9, 0, time.UTC)
	timeKey = keyKind{sqlite: "datetime", postgres: "timestamptz", mysql: "datetime(6)", sqlserver: "datetimeoffset",
		values: append(each(func(d time.Duration) any { return now.Add(d) }, 0, time.Microsecond, time.Millisecond, time.Second, time.Hour, 48*time.Hour),
			now.In(time.FixedZone("CEST", 7200)), now.Add(time.Minute).In(time.FixedZone("EST", -18000)))}
)

// uuidText is a UUID that the program keeps as text, in either case.
type uuidText string

func (uuidText) GormDataType() string { return "uuid" }

func each[T any](convert func(T) any, values ...T) (converted []any) {
	for _, v := range values {
		converted = append(converted, convert(v))
	}
	return converted
}

func uuids(convert func(uuid.UUID) any) (ids []any) {
	for i := range byte(10) {
		ids = append(ids, convert(uuid.NewSHA1(uuid.Nil, []byte{i})))
	}
	return ids
}
