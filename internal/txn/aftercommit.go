package txn

import (
	"fmt"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
	"github.com/gorm-applock/applock/internal/txstate"
)

var errUnseenCommit = fmt.Errorf("%w: the plugin cannot see this transaction's commit; begin it with WithAppLock, or use JoinContext or Connector", lock.ErrUnsupported)

// AfterCommit has fn run once the caller's transaction has committed.
func AfterCommit(a *acquire.Attempt, fn func()) error {
	ref := txstate.Use(a.Config, a.Joined)
	defer ref.Done()
	if err := gormx.CheckTx(a.Joined); err != nil {
		return err
	} else if !ref.Watched() && ref.BegunBy() != txstate.GORM {
		return errUnseenCommit
	}
	t, err := Join(a)
	if err != nil {
		return err
	}
	return t.AfterCommit(fn)
}
