package sqlserver

import (
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// ByHand says how a person takes key.
func ByHand(key lock.Key) engine.ByHand {
	return engine.ByHand{Server: "SQL Server", Key: Name(key.Name), Release: "COMMIT;",
		Take: fmt.Sprintf(`DECLARE @code int, @name nvarchar(255) = %s, @principal nvarchar(128) = %s;
BEGIN TRANSACTION;
EXEC @code = sys.sp_getapplock @Resource = @name, @LockMode = 'Exclusive', @LockTimeout = 5000, @DbPrincipal = @principal;
SELECT @code; -- 0 or 1 if granted`, literal(Name(key.Name)), literal(key.Principal))}
}

// literal spells text so that a terminal shows all of it and it can be pasted.
func literal(text string) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return "N'" + strings.ReplaceAll(text, "'", "''") + "'"
	}
	units, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune(text)))
	return fmt.Sprintf("CAST(0x%X AS nvarchar(255))", units)
}
