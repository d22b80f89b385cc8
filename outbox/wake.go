package outbox

import (
	"database/sql"
	"errors"
	"sync"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/sqltable"
)

// Wake makes the relay look for messages now, and not at its next poll. It never blocks, and any
// goroutine may call it. Call it on a signal from other processes, such as a PostgreSQL
// notification. A commit that the plugin sees in this process wakes the relay already.
func (r *Relay) Wake() {
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

// address is what a process knows about where a table is.
type address struct {
	pool                  *sql.DB
	dialect, schema, name string
}

func (t Table) addressOn(source *gorm.DB) address {
	conn, _ := gormx.Unwrap(source.Statement.ConnPool)
	schema, name := sqltable.Split(string(t))
	return address{gormx.SQLDB(source.Config, conn), source.Name(), schema, name}
}

// mayBe reports whether a and b can be one table. Two pools may lead to one database.
func (a address) mayBe(b address) bool {
	return a.dialect == b.dialect && a.name == b.name && (a.schema == b.schema || a.schema == "" || b.schema == "")
}

// running maps the *dispatcher of each Run in this process to its table's address.
var running sync.Map

// wakeAfterCommit has tx's commit wake the table's relays. If the plugin cannot see that commit,
// they find the messages by polling.
func (a address) wakeAfterCommit(tx *gorm.DB) error {
	err := applock.AfterCommit(tx, a.wakeRelays)
	if errors.Is(err, applock.ErrUnsupported) || errors.Is(err, applock.ErrNotInstalled) {
		return nil
	}
	return err
}

// wakeRelays prefers the relays on the writer's own pool, so that with a database for each tenant
// a commit does not wake them all.
func (a address) wakeRelays() {
	var same, others []*Relay
	running.Range(func(d, at any) bool {
		if b := at.(address); a == b {
			same = append(same, d.(*dispatcher).Relay)
		} else if a.mayBe(b) {
			others = append(others, d.(*dispatcher).Relay)
		}
		return true
	})
	if len(same) == 0 {
		same = others
	}
	for _, r := range same {
		r.Wake()
	}
}
