package engine

import (
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"

	"github.com/gorm-applock/applock/internal/lock"
)

// ByHand is how a person takes a lock on one kind of server.
type ByHand struct {
	Server string
	// Key is what the server sees.
	Key string
	// Take holds the lock exclusively until Release.
	Take, Release string
}

// ByHandOnEach spells key for each server. MySQL's key depends on the database, and is empty without one.
func ByHandOnEach(key lock.Key, database string) []ByHand {
	mysqlKey := ""
	if database != "" {
		mysqlKey = mysqlName(database, key)
	}
	mysqlHash := fmt.Sprintf("SHA2(CONCAT(CAST(DATABASE() AS BINARY), x'%x'), 256)", "\x00"+key.Principal+"\x00"+key.Name)
	return []ByHand{{
		Server: "SQL Server", Key: sqlServerName(key.Name), Release: "COMMIT;",
		Take: fmt.Sprintf(`DECLARE @code int, @name nvarchar(255) = %s, @principal nvarchar(128) = %s;
BEGIN TRANSACTION;
EXEC @code = sys.sp_getapplock @Resource = @name, @LockMode = 'Exclusive', @LockTimeout = 5000, @DbPrincipal = @principal;
SELECT @code; -- 0 or 1 if granted`, tsqlLiteral(sqlServerName(key.Name)), tsqlLiteral(key.Principal)),
	}, {
		Server: "PostgreSQL", Key: strconv.FormatInt(postgresKey(key), 10), Release: "COMMIT;",
		Take: fmt.Sprintf("BEGIN ISOLATION LEVEL READ COMMITTED;\nSELECT pg_advisory_xact_lock(%d);", postgresKey(key)),
	}, {
		Server: "MySQL and MariaDB", Key: mysqlKey, Release: "SELECT RELEASE_LOCK(" + mysqlHash + "); -- after any COMMIT",
		Take: "SELECT GET_LOCK(" + mysqlHash + ", 5); -- 1 if granted",
	}}
}

// tsqlLiteral spells text so that a terminal shows all of it and it can be pasted.
func tsqlLiteral(text string) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return "N'" + strings.ReplaceAll(text, "'", "''") + "'"
	}
	units, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune(text)))
	return fmt.Sprintf("CAST(0x%X AS nvarchar(255))", units)
}
