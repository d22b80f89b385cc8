package write

import (
	"sync"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/txn"
)

// Goroutines may share a caller's transaction. Once the plugin has joined it, its statements take
// turns with the look-ups. One that began earlier must do so too: in the middle of a look-up it
// would break the connection, or be undone with the look-up's savepoint.

// sending maps a gorm.Tx, while such a statement runs, to a channel that is closed at its end.
var sending sync.Map

// sendInTurn has a write in a transaction that is not joined yet take its turn, until restore.
func sendInTurn(db *gorm.DB) (restore func()) {
	if _, own := db.Statement.ConnPool.(*gormx.TrackedTx); own { // which would count this as a use
		return func() {}
	}
	pool, _ := gormx.Unwrap(db.Statement.ConnPool)
	tx, ok := pool.(gorm.Tx)
	if !ok || txn.On(tx) != nil || gormx.IsDefaultTransaction(tx) {
		return func() {}
	}
	return gormx.Serialize(db.Statement, unjoined{tx: tx})
}

// unjoined is a gormx.Guard for Serialize, which calls only Send.
type unjoined struct {
	gormx.Guard
	tx gorm.Tx
}

func (u unjoined) Send(statement func() error) error {
	ended := make(chan struct{})
	for {
		other, busy := sending.LoadOrStore(u.tx, ended)
		if !busy {
			break
		}
		<-other.(chan struct{})
	}
	defer close(ended)
	defer sending.Delete(u.tx)
	if t := txn.On(u.tx); t != nil {
		return t.Send(statement)
	}
	return statement()
}

// join is txn.Join, and waits for a statement that was sent without knowing of that.
func join(a *acquire.Attempt) (*txn.Transaction, error) {
	t, err := txn.Join(a)
	if ended, busy := sending.Load(a.Joined); busy {
		<-ended.(chan struct{})
	}
	return t, err
}
