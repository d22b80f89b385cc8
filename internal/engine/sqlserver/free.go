package sqlserver

import (
	"context"
	"database/sql"
	"fmt"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// tsqlLockFree stops when it has @p5 names. @taken gets a 1 or a 0 for each that it has tried.
const tsqlLockFree = `DECLARE @count int = 0;
SET @taken = N'';
` + tsqlEachRequest + tsqlGetLock + `
	IF @rc < -1 BEGIN SET @last = @rc; BREAK; END;
	SET @taken = @taken + CASE WHEN @rc >= 0 THEN N'1' ELSE N'0' END;
	IF @rc >= 0 SET @count = @count + 1;
	IF @count >= @p5 BREAK;
	SET @at = @at + 1;
END;
SET @code = @last;`

func (s Engine) lockFree(ctx context.Context, c engine.Conn, r engine.Request) (engine.Answer, error) {
	const step = 1000 // the preset sizes the parameter, and each size has a cached plan
	marks := strings.Repeat(" ", (len(r.Locks)+step-1)/step*step)
	answer, err := s.request(ctx, c, tsqlLockFree, r, r.Limit, sql.Named("taken", sql.Out{Dest: &marks}))
	var taken []lock.Lock
	for i, l := range r.Locks[:min(len(marks), len(r.Locks))] {
		if marks[i] == '1' {
			taken = append(taken, l)
		}
	}
	switch {
	case err != nil:
		return engine.Answer{}, err
	case answer.Granted():
		return engine.Took(taken), nil
	case len(taken) > 0:
		return engine.Answer{}, fmt.Errorf("sp_getapplock returned %d after it had granted other names", answer.Code)
	}
	return answer, nil
}
