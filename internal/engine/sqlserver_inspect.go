package engine

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/gorm-applock/applock/internal/lock"
)

const tsqlInspect = `SELECT l.request_session_id, l.request_mode, l.request_status, l.request_owner_type,
	COALESCE(s.host_name, N''), COALESCE(s.program_name, N''),
	COALESCE(DATEDIFF_BIG(millisecond, t.transaction_begin_time, GETDATE()), 0)
FROM sys.dm_tran_locks l
LEFT JOIN sys.dm_exec_sessions s ON s.session_id = l.request_session_id
LEFT JOIN sys.dm_tran_active_transactions t ON t.transaction_id = l.request_owner_id
WHERE l.resource_type = N'APPLICATION' AND l.resource_database_id = DB_ID()
	AND CHARINDEX(CONCAT(DATABASE_PRINCIPAL_ID(@p1), N':[', @p2), l.resource_description COLLATE Latin1_General_BIN2) = 1
ORDER BY l.request_session_id;`

var tsqlModes = map[string]lock.Mode{
	"X": lock.Exclusive, "S": lock.Shared, "U": lock.Update, "IS": lock.IntentShared, "IX": lock.IntentExclusive,
	"SIX": lock.SharedIntentExclusive, "UIX": lock.UpdateIntentExclusive,
}

func (sqlServer) Inspect(ctx context.Context, c Conn, key lock.Key) ([]SessionInfo, error) {
	// The view shows "principal:[the first 32 characters]:(hash)".
	const visible, noServerState, noPermission, noDatabaseState = 32, 300, 297, 262
	units := utf16.Encode([]rune(key.Name))
	inexact := len(units) >= visible
	prefix := key.Name + "]:("
	if inexact {
		prefix = strings.TrimSuffix(string(utf16.Decode(units[:visible])), "\uFFFD")
	}
	var sessions []SessionInfo
	err := c.Query(ctx, tsqlInspect, []any{key.Principal, prefix}, func(rows *sql.Rows) error {
		var mode, status, owner string
		s := SessionInfo{Inexact: inexact}
		err := rows.Scan(&s.ID, &mode, &status, &owner, &s.Host, &s.Program, &s.Age)
		s.Mode, s.Granted, s.Age = tsqlModes[mode], status == "GRANT", s.Age*time.Millisecond
		s.Owner = map[string]string{"TRANSACTION": "Transaction", "SESSION": "Session"}[owner]
		sessions = append(sessions, s)
		return err
	})
	if tsqlRaised(err, noServerState, noPermission, noDatabaseState) {
		err = fmt.Errorf("seeing other sessions needs GRANT VIEW SERVER STATE (VIEW DATABASE STATE on Azure SQL Database): %w", err)
	}
	if err != nil {
		return nil, err
	}
	return sessions, nil
}
