package sqlserver

import (
	"context"
	"database/sql"
	"fmt"
	"regexp"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

const (
	tsqlApplicationLocks = `
FROM sys.dm_tran_locks l
LEFT JOIN sys.dm_exec_sessions s ON s.session_id = l.request_session_id
LEFT JOIN sys.dm_tran_active_transactions t ON t.transaction_id = l.request_owner_id AND l.request_owner_type = N'TRANSACTION'
WHERE l.resource_type = N'APPLICATION' AND l.resource_database_id = DB_ID()`

	// tsqlToken has the transaction's id, and the time of the login, as session ids are used again. A
	// session lock has what Renumber has set instead of that id.
	tsqlToken = `CONCAT(l.request_owner_id, N'/', CONVERT(nvarchar(23), s.login_time, 126),
	CASE WHEN l.request_owner_type = N'SESSION' THEN CAST(SUBSTRING(s.context_info, 1, 8) AS bigint) END)`

	tsqlInspectAll = `SELECT l.request_session_id, RTRIM(l.resource_description), ` + tsqlToken + `,
	l.request_mode, l.request_status, l.request_owner_type, COALESCE(s.host_name, N''), COALESCE(s.program_name, N''),
	COALESCE(DATEDIFF_BIG(millisecond, COALESCE(t.transaction_begin_time, s.login_time), GETDATE()), 0)` + tsqlApplicationLocks

	tsqlInspect = tsqlInspectAll + `
	AND CHARINDEX(CONCAT(DATABASE_PRINCIPAL_ID(@p1), N':[', @p2), l.resource_description COLLATE Latin1_General_BIN2) = 1`

	// KILL takes no parameter, so the session's id is formatted in.
	tsqlTerminate = `IF EXISTS (SELECT 1` + tsqlApplicationLocks + `
	AND l.request_session_id = %[1]d AND l.resource_description COLLATE Latin1_General_BIN2 = @p1 AND ` + tsqlToken + ` = @p2
	AND CASE l.request_status WHEN N'GRANT' THEN 1 ELSE 0 END = @p3)
BEGIN
	KILL %[1]d;
	SET @ended = 1;
END;`
)

var tsqlModes = map[string]lock.Mode{
	"X": lock.Exclusive, "S": lock.Shared, "U": lock.Update, "IS": lock.IntentShared, "IX": lock.IntentExclusive,
	"SIX": lock.SharedIntentExclusive, "UIX": lock.UpdateIntentExclusive,
}

// The view describes a lock as "principal:[the first 32 characters]:(hash)".
const tsqlVisible = 32

var tsqlDescription = regexp.MustCompile(`(?s)^\d+:\[(.*)\]:\(\w+\)$`)

func (e Engine) Inspect(ctx context.Context, c engine.Conn, key lock.Key) ([]engine.SessionInfo, error) {
	prefix := key.Name + "]:("
	if units := utf16.Encode([]rune(key.Name)); len(units) >= tsqlVisible {
		prefix = strings.TrimSuffix(string(utf16.Decode(units[:tsqlVisible])), "\uFFFD")
	}
	return e.list(ctx, c, tsqlInspect, key.Principal, prefix)
}

func (e Engine) InspectAll(ctx context.Context, c engine.Conn, _ []lock.Key) ([]engine.SessionInfo, error) {
	return e.list(ctx, c, tsqlInspectAll)
}

func (Engine) list(ctx context.Context, c engine.Conn, query string, args ...any) ([]engine.SessionInfo, error) {
	var sessions []engine.SessionInfo
	err := c.Query(ctx, query, args, func(rows *sql.Rows) error {
		var mode, status, owner string
		var s engine.SessionInfo
		err := rows.Scan(&s.ID, &s.Key, &s.Token, &mode, &status, &owner, &s.Host, &s.Program, &s.Age)
		s.Mode, s.Granted, s.Age = tsqlModes[mode], status == "GRANT", s.Age*time.Millisecond
		s.Owner = map[string]string{"TRANSACTION": "Transaction", "SESSION": "Session"}[owner]
		if match := tsqlDescription.FindStringSubmatch(s.Key); match != nil {
			s.Name = match[1]
		}
		s.Inexact = s.Name == "" || len(utf16.Encode([]rune(s.Name))) >= tsqlVisible
		sessions = append(sessions, s)
		return err
	})
	if err != nil {
		return nil, tsqlNameGrant(err)
	}
	return sessions, nil
}

func (Engine) Terminate(ctx context.Context, c engine.Conn, s engine.SessionInfo) (bool, error) {
	const noSuchSession = 6106
	var ended int64
	_, err := c.Exec(ctx, fmt.Sprintf(tsqlTerminate, s.ID), s.Key, s.Token, s.Granted, sql.Named("ended", sql.Out{Dest: &ended}))
	if tsqlRaised(err, noSuchSession) {
		return false, nil
	}
	return ended == 1, tsqlNameGrant(err)
}

func tsqlNameGrant(err error) error {
	const noServerState, noPermission, noDatabaseState, noKill = 300, 297, 262, 6102
	switch {
	case tsqlRaised(err, noKill):
		return fmt.Errorf("ending a session needs GRANT ALTER ANY CONNECTION (KILL DATABASE CONNECTION on Azure SQL Database): %w", err)
	case tsqlRaised(err, noServerState, noPermission, noDatabaseState):
		return fmt.Errorf("seeing other sessions needs GRANT VIEW SERVER STATE (on Azure SQL Database, VIEW DATABASE STATE or the role ##MS_ServerStateReader##): %w", err)
	default:
		return err
	}
}
