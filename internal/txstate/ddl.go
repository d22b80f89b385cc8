package txstate

import (
	"fmt"

	"github.com/gorm-applock/applock/internal/lock"
)

var errDDL = fmt.Errorf("%w: on MySQL this statement would end the transaction, and with LockTable that frees its locks; use WithSessionLock around DDL", lock.ErrUnsupported)

// checkDDL refuses a statement after which the rest of a function would run without its locks.
func (r *Record) checkDDL(statement string) error {
	if r.currentRules().DDLFreesLocks && endsSQL.MatchString(statement) && !keepsSQL.MatchString(statement) {
		return errDDL
	}
	return nil
}
