package txstate

import (
	"cmp"
	"database/sql"
	"database/sql/driver"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/connector"
	"github.com/gorm-applock/applock/internal/lock"
)

// Connector wraps a driver's connector, which then sees the end of each transaction.
func Connector(inner driver.Connector, mayRollBack func(error) bool) driver.Connector {
	return connector.New(inner, func(level sql.IsolationLevel) connector.Listener {
		return &driverTx{Record{viaConnector: true, mayRollBack: mayRollBack, level: level}}
	})
}

// driverTx is a record as the connector sees it. It is listed once somebody asks for it.
type driverTx struct{ Record }

// ofConnector returns the record of a transaction of db, if a connector has made one.
func ofConnector(db *sql.DB, tx gorm.Tx) *Record {
	d, ok := connector.ListenerOf(db, tx).(*driverTx)
	if !ok {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.tx == nil {
		d.init(tx).db = db
	}
	d.keep(tx)
	return &d.Record
}

var errEndPanicked = errors.New("applock: the logger panicked at the transaction's end")

// End implements connector.Listener. It runs inside the driver's Commit or Rollback.
func (d *driverTx) End(end connector.End) error {
	var refused error
	if end.Commit && d.hasAfterCommit() {
		refused = d.probeAtEnd(end)
		end.Commit = refused == nil
	}
	err := end.Send()
	d.Release(nil) // after which no holder can come
	holder := d.Holder()
	if holder == nil {
		return err
	}
	if d.currentRules().LocksOutlive {
		d.resetAtEnd(end, err != nil)
	}
	err = cmp.Or(refused, err)
	d.outsideDriver(func() { d.Ended(end.Commit && err == nil, err) })
	return err
}

// probeAtEnd is verifyBeforeCallersCommit for a *sql.Tx that takes no more statements.
func (d *driverTx) probeAtEnd(end connector.End) (err error) {
	if failure := d.takeFailure(); failure != nil {
		err = errEndPanicked
		defer d.logPanic()
		end.Borrow(func(conn *sql.DB) { err = d.Holder().CheckOpen(conn, failure) })
	}
	return err
}

func (d *driverTx) resetAtEnd(end connector.End, failed bool) {
	fit := false
	defer func() {
		if !fit {
			end.Discard()
		}
	}()
	defer d.logPanic()
	d.mu.Lock()
	inDoubt := d.inDoubt
	d.mu.Unlock()
	end.Borrow(func(conn *sql.DB) { fit = d.Holder().Reset(conn, failed, inDoubt) })
}

// outsideDriver runs the user's observers and AfterCommit functions, and waits for them unless they
// may be waiting for the connection, which database/sql frees only when the driver returns.
func (d *driverTx) outsideDriver(run func()) {
	waits, start := d.db.Stats().WaitCount, time.Now()
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer d.logPanic()
		run()
	}()
	tick := time.NewTicker(time.Millisecond)
	defer tick.Stop()
	for d.db.Stats().WaitCount == waits && time.Since(start) < lock.CleanupTimeout {
		select {
		case <-done:
			return
		case <-tick.C:
		}
	}
}
