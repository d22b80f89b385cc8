package txstate

import (
	"fmt"
	"regexp"

	"github.com/gorm-applock/applock/internal/lock"
)

var (
	// commitsSQL matches MySQL's statements that commit the open transaction, and temporarySQL those among them that do not.
	commitsSQL   = regexp.MustCompile(`(?is)^(?:\s|/\*.*?\*/)*(?:create|alter|drop|rename|truncate|grant|revoke|lock\s+tables?|(?:analyze|optimize|repair)\s+table)\b`)
	temporarySQL = regexp.MustCompile(`(?is)^(?:\s|/\*.*?\*/)*(?:create(?:\s+or\s+replace)?|drop)\s+temporary\b`)

	errDDL = fmt.Errorf("%w: on MySQL this statement would commit the transaction, and with LockTable that frees its locks; use WithSessionLock around DDL", lock.ErrUnsupported)
)

// checkDDL refuses a statement after which the rest of a function would run without its locks.
func (r *Record) checkDDL(statement string) error {
	if r.currentRules().DDLFreesLocks && commitsSQL.MatchString(statement) && !temporarySQL.MatchString(statement) {
		return errDDL
	}
	return nil
}
