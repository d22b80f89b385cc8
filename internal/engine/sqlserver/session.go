package sqlserver

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
	"time"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// tsqlLockSession walks a list in which each name is followed by its companion, and stops at the
// first pair that is granted. @name is set while it holds a name. If a release fails, @code keeps
// its preset value.
const tsqlLockSession = `DECLARE @name nvarchar(255), @drop nvarchar(255), @dropped int;
` + tsqlEachRequest + `	IF @at % 2 = 1 AND @name IS NULL SET @rc = -1; ELSE
` + tsqlGetLock + `
	IF @name IS NOT NULL
	BEGIN
		SET @drop = CASE WHEN @rc >= 0 THEN @resource ELSE @name END;
		SET @dropped = -999;
		EXEC @dropped = sys.sp_releaseapplock @Resource = @drop, @LockOwner = @p3, @DbPrincipal = @principal;
		IF @dropped < 0 RETURN;
		IF @rc > @last SET @last = @rc;
		IF @rc >= 0 BREAK;
	END;
	SET @name = CASE WHEN @rc >= 0 THEN @resource END;
	SET @last = @rc;
	IF @rc < -1 BREAK;
	SET @at = @at + 1;
END;
SET @code = @last;`

func (s Engine) lockSession(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	pairs := r
	pairs.Locks = make([]lock.Lock, 0, 2*len(r.Locks))
	for _, l := range r.Locks {
		// This mode waits for fenced transactions, but not for another sharer that is passing.
		pairs.Locks = append(pairs.Locks, l, lock.Lock{Key: l.Companion(), Mode: lock.IntentExclusive, NoWait: l.NoWait})
	}
	answer, err := s.request(ctx, c, tsqlLockSession, pairs)
	answer.At /= 2
	if answer.Granted() {
		answer.Taken = r.Locks[answer.At:][:1]
	} else if answer.Code == engine.Deadlock && answer.Cause != nil { // error 1205 ends the batch before its release
		_, err = s.ReleaseSession(ctx, c, r.Locks[0])
	}
	return answer, err
}

func (s Engine) ReleaseSession(ctx context.Context, c engine.Conn, l lock.Lock) (bool, error) {
	return s.release(ctx, c, engine.Session, l)
}

const tsqlCheckFence = `SET @code = CASE WHEN APPLOCK_MODE(@p1, @p2, 'Session') = N'NoLock' THEN 0
	WHEN APPLOCK_TEST(@p4, @p3, 'Exclusive', 'Session') = 0 THEN 2 ELSE 1 END;`

func (Engine) CheckFence(ctx context.Context, c engine.Conn, key, witness lock.Key) (held, fenced bool, err error) {
	var code int64
	_, err = c.Exec(ctx, tsqlCheckFence, key.Principal, Name(key.Name), Name(witness.Name), witness.Principal, sql.Named("code", sql.Out{Dest: &code}))
	return engine.FenceAnswer(code, err)
}

func (s Engine) Sessions() (engine.Sessions, error) { return s, nil }

func (s Engine) CheckSession(ctx context.Context, c engine.Conn, key lock.Key, _ time.Duration) (bool, error) {
	mode, err := s.mode(ctx, c, engine.Session, key)
	return mode != lock.NoLock, err
}

func (Engine) RestartSession(context.Context, engine.Conn, time.Duration) error { return nil }

func (Engine) EndSession(context.Context, engine.Conn) error { return nil }

// Fold allows for a server that finds a principal however it is spelled.
func (Engine) Fold(key lock.Key) lock.Key {
	key.Principal = strings.ToLower(strings.TrimRight(key.Principal, " "))
	return key
}

// Renumber puts the ID where sys.dm_exec_sessions shows it. The driver's reset clears it.
func (Engine) Renumber(ctx context.Context, c engine.Conn) error {
	_, err := c.Exec(ctx, fmt.Sprintf("SET CONTEXT_INFO 0x%016X;", c.Shown.ID))
	return err
}
