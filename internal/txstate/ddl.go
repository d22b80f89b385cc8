package txstate

import (
	"fmt"
	"regexp"

	"github.com/gorm-applock/applock/internal/lock"
)

// comments may come before a statement. The server runs the text of one that starts with "!".
const comments = `(?is)^(?:\s|/\*M?!\d*|/\*.*?\*/|(?:--|#)[^\n]*\n)*`

var (
	// endsSQL matches MySQL's statements that end the open transaction, and keepsSQL those among them that do not.
	endsSQL = regexp.MustCompile(comments + `(?:create|alter|drop|rename|truncate|grant|revoke|lock\s+tables?|(?:analyze|optimize|repair)\s+table|` +
		`commit|rollback|begin|start\s+transaction)\b`)
	keepsSQL = regexp.MustCompile(comments + `(?:(?:create(?:\s+or\s+replace)?|drop)\s+temporary|rollback(?:\s+work)?\s+to|begin\s+not\s+atomic)\b`)

	errDDL = fmt.Errorf("%w: on MySQL this statement would end the transaction, and with LockTable that frees its locks; use WithSessionLock around DDL", lock.ErrUnsupported)
)

// checkDDL refuses a statement after which the rest of a function would run without its locks.
func (r *Record) checkDDL(statement string) error {
	if r.currentRules().DDLFreesLocks && endsSQL.MatchString(statement) && !keepsSQL.MatchString(statement) {
		return errDDL
	}
	return nil
}
