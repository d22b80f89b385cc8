// Package sqlserver locks with sp_getapplock.
package sqlserver

import (
	"context"
	"crypto/sha512"
	"database/sql"
	"encoding/base64"
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode/utf16"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Engine implements engine.Engine.
type Engine struct{ engine.Defaults }

func (Engine) Traits() engine.Traits {
	return engine.Traits{GuessSeesUncommitted: true, VerifyLocksRows: true}
}

func (Engine) Savepoints() engine.Savepoints {
	return engine.Savepoints{Set: "SAVE TRANSACTION ", RollbackTo: "ROLLBACK TRANSACTION "}
}

func (Engine) Effective(mode lock.Mode) lock.Mode { return mode }

// The batches walk the list in @p1, so that one text and one cached plan serve any
// number of names. See packLocks for the list. @code keeps its preset value unless
// the whole list was walked or a call refused.
const (
	tsqlEachLock = `DECLARE @pos int = 1, @end int, @rc int, @last int = 0, @flags nchar(2), @principal nvarchar(128), @resource nvarchar(255);
SET @at = 0;
WHILE @at < @p2
BEGIN
	SET @flags = SUBSTRING(@p1 COLLATE Latin1_General_BIN2, @pos, 2);
	SET @end = CHARINDEX(N'|', @p1 COLLATE Latin1_General_BIN2, @pos);
	SET @principal = REPLACE(REPLACE(SUBSTRING(@p1 COLLATE Latin1_General_BIN2, @pos + 2, @end - @pos - 2), N'~!', N'|'), N'~-', N'~');
	SET @pos = @end + 1;
	SET @end = CHARINDEX(N'|', @p1 COLLATE Latin1_General_BIN2, @pos);
	SET @resource = REPLACE(REPLACE(SUBSTRING(@p1 COLLATE Latin1_General_BIN2, @pos, @end - @pos), N'~!', N'|'), N'~-', N'~');
	SET @pos = @end + 1;
	SET @rc = -999;
`
	tsqlNextLock = `
	IF @rc < 0 OR @rc > @last SET @last = @rc;
	IF @rc < 0 BREAK;
	SET @at = @at + 1;
END;
SET @code = @last;`

	tsqlEachRequest = `DECLARE @start datetime2 = SYSUTCDATETIME(), @mode varchar(32), @wait int;
IF CAST(DATABASEPROPERTYEX(DB_NAME(), 'Updateability') AS nvarchar(128)) = N'READ_ONLY' BEGIN SET @code = -1000; RETURN; END;
` + tsqlEachLock + `	SET @mode = CASE LEFT(@flags, 1) WHEN N'1' THEN 'Shared' WHEN N'2' THEN 'Update' WHEN N'3' THEN 'IntentShared' WHEN N'4' THEN 'IntentExclusive' ELSE 'Exclusive' END;
	SET @wait = @p4;
	IF @wait > 0 AND @at > 0 SET @wait = @p4 - DATEDIFF(millisecond, @start, SYSUTCDATETIME());
	IF RIGHT(@flags, 1) = N'0' OR (@wait < 0 AND @p4 >= 0) SET @wait = 0;
`
	tsqlGetLock = `	EXEC @rc = sys.sp_getapplock @Resource = @resource, @LockMode = @mode, @LockOwner = @p3, @LockTimeout = @wait, @DbPrincipal = @principal;`

	tsqlAcquire = tsqlEachRequest + tsqlGetLock + tsqlNextLock

	// Releasing a name that is not held raises an error, which under XACT_ABORT ends the transaction.
	tsqlRelease = tsqlEachLock + `	IF APPLOCK_MODE(@principal, @resource, @p3) <> N'NoLock'
		EXEC @rc = sys.sp_releaseapplock @Resource = @resource, @LockOwner = @p3, @DbPrincipal = @principal;` + tsqlNextLock
)

// tsqlReadOnly is tsqlEachRequest's own code.
const tsqlReadOnly = -1000

// request runs a batch that starts with tsqlEachRequest.
func (s Engine) request(ctx context.Context, c engine.Conn, batch string, r engine.Request, more ...any) (engine.Answer, error) {
	answer, err := s.walk(ctx, c, batch, r.Locks, r.Owner, append([]any{engine.Milliseconds(r.Wait)}, more...)...)
	switch {
	case tsqlRaised(err, tsqlDeadlock):
		return engine.Answer{Code: engine.Deadlock, At: answer.At, Cause: err}, nil
	case tsqlRaised(err, tsqlUnknownPrincipal):
		answer.Code, answer.Cause = engine.Invalid, err
	case err != nil:
		return engine.Answer{}, err
	case answer.Code == tsqlReadOnly:
		return engine.OnReplica, nil
	}
	return answer, nil
}

func (s Engine) Acquire(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	switch {
	case r.Owner == engine.Session:
		return s.lockSession(ctx, c, r)
	case r.Limit > 0:
		return s.lockFree(ctx, c, r)
	}
	answer, err := s.request(ctx, c, tsqlAcquire, r)
	if err != nil || answer.Code == engine.Deadlock && answer.Cause != nil { // error 1205 has rolled back
		return answer, err
	}
	if !answer.Granted() && answer.At > 0 && r.Joined {
		undone, err := s.walk(ctx, c, tsqlRelease, r.Locks[:answer.At], r.Owner)
		if err != nil {
			return engine.Answer{}, fmt.Errorf("sp_getapplock returned %d, and releasing the names before it failed: %w", answer.Code, err)
		} else if undone.Code != engine.Granted {
			answer.Cause = fmt.Errorf("sp_releaseapplock returned %d, so the names before it last to the transaction's end", undone.Code)
		}
	}
	return answer, nil
}

func (s Engine) EarlyRelease() (engine.Release, error) {
	return func(ctx context.Context, c engine.Conn, l lock.Lock) (bool, error) {
		return s.release(ctx, c, engine.Transaction, l)
	}, nil
}

func (s Engine) release(ctx context.Context, c engine.Conn, owner engine.Owner, l lock.Lock) (bool, error) {
	answer, err := s.walk(ctx, c, tsqlRelease, []lock.Lock{l}, owner)
	return err == nil && answer.Code == engine.Granted, err
}

// walk runs a batch over locks. It uses Exec and an output parameter, because the
// driver reports a missing return status as 0, which means granted.
func (Engine) walk(ctx context.Context, c engine.Conn, batch string, locks []lock.Lock, owner engine.Owner, more ...any) (engine.Answer, error) {
	const unanswered = math.MinInt32
	code, at := sql.NullInt64{Int64: unanswered, Valid: true}, sql.NullInt64{Valid: true}
	args := append([]any{packLocks(locks), len(locks), owner.String()}, more...)
	_, err := c.Exec(ctx, batch, append(args, sql.Named("code", sql.Out{Dest: &code}), sql.Named("at", sql.Out{Dest: &at}))...)
	answer := engine.Answer{Code: engine.Code(min(code.Int64, 0)), At: min(max(int(at.Int64), 0), len(locks)-1)}
	switch {
	case err != nil:
		return answer, err
	case !code.Valid || code.Int64 == unanswered:
		return answer, engine.ErrNoCode
	case code.Int64 > 1:
		return answer, fmt.Errorf("%w: unknown return code %d", lock.ErrInvalid, code.Int64)
	case code.Int64 == 1:
		answer.Code = engine.GrantedAfterWait
	case code.Int64 == 0:
		answer.Code = engine.Granted
	}
	return answer, nil
}

var listEscaper = strings.NewReplacer("~", "~-", "|", "~!")

// packLocks lists each lock as its mode's digit, 1 or 0 for whether to wait, its
// principal, "|", its name and "|". The list is padded, because each length of a
// string parameter gets a cached plan of its own.
func packLocks(locks []lock.Lock) string {
	var list strings.Builder
	for _, l := range locks {
		wait := "1"
		if l.NoWait {
			wait = "0"
		}
		list.WriteString(strconv.Itoa(int(l.Mode)) + wait + listEscaper.Replace(l.Principal) + "|")
		list.WriteString(listEscaper.Replace(Name(l.Name)) + "|")
	}
	const step, longestSized = 128, 4000 // longer strings are all nvarchar(max)
	if list.Len() <= 3*longestSized {
		list.WriteString(strings.Repeat(" ", step-1-(len(utf16.Encode([]rune(list.String())))-1)%step))
	}
	return list.String()
}

// Name fits a name into sp_getapplock's 255 UTF-16 units. The format
// never changes.
func Name(name string) string {
	const limit, kept = 255, 167
	if len(name) <= limit {
		return name
	}
	units := utf16.Encode([]rune(name))
	if len(units) <= limit {
		return name
	}
	sum := sha512.Sum512([]byte(name))
	return string(utf16.Decode(units[:kept])) + base64.StdEncoding.EncodeToString(sum[:])
}

func (s Engine) Held(ctx context.Context, c engine.Conn, granted lock.Lock) (lock.Mode, error) {
	return s.mode(ctx, c, engine.Transaction, granted.Key)
}

func (Engine) mode(ctx context.Context, c engine.Conn, owner engine.Owner, key lock.Key) (lock.Mode, error) {
	answer := fmt.Sprintf("%32s", "") // the preset sizes the parameter
	_, err := c.Exec(ctx, "SET @mode = APPLOCK_MODE(@p1, @p2, @p3);",
		key.Principal, Name(key.Name), owner.String(), sql.Named("mode", sql.Out{Dest: &answer}))
	if tsqlRaised(err, tsqlUnknownPrincipal) {
		return lock.NoLock, fmt.Errorf("%w: %w", lock.ErrInvalid, err)
	} else if err != nil {
		return lock.NoLock, err
	}
	mode, ok := lock.ParseMode(answer)
	if !ok {
		return lock.NoLock, fmt.Errorf("APPLOCK_MODE answered %q", answer)
	}
	return mode, nil
}

// Reset undoes a transaction's isolation level, which even the driver's reset keeps.
func (Engine) Reset(ctx context.Context, c engine.Conn, e engine.Ended) bool {
	if !e.Clean() || !e.SetIsolation {
		return e.Clean()
	}
	ctx, cancel := lock.CleanupContext(ctx)
	defer cancel()
	_, err := c.Exec(ctx, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;")
	return err == nil
}
