package peers

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"
)

const shortLease, freezeTime = 2 * time.Second, 4 * time.Second

// safeguard is what a user can add against a frozen holder.
type safeguard string

const (
	none safeguard = "none"
	// idleLimit has PostgreSQL end a transaction that is idle for as long as the lease.
	idleLimit safeguard = "`idle_in_transaction_session_timeout`"
	// versionCheck writes only if the row is as it was read. It is for the locks that have a lease.
	versionCheck safeguard = "version check"
)

var errStale = errors.New("the counter has changed since it was read")

func (r rig) frozen(b *testing.B) {
	fmt.Print("\n| Frozen holder | Safeguard | The next caller waits | Updates lost | The holder's call |\n|---|---|--:|--:|---|\n")
	for _, c := range r.contenders {
		if c.variant {
			continue
		}
		r.freeze(b, c, none)
		r.freeze(b, c, idleLimit)
		if c.server != "" {
			r.freeze(b, c, versionCheck)
		}
	}
	b.ReportMetric(0, "ns/op")
}

// freeze stops a holder between its read and its write, while another process asks for the lock.
func (r rig) freeze(b *testing.B, c contender, guard safeguard) {
	const id = 1
	r.reset(b, id)
	database := *r.linked
	if guard == idleLimit {
		database.DSN += fmt.Sprintf("&idle_in_transaction_session_timeout=%d", shortLease.Milliseconds())
	}
	next := c.open(c.process(b, database, shortLease))()
	frozen := c.process(b, database, shortLease)
	holder := c.open(frozen)()

	var waited time.Duration
	var nextDone chan error
	holderErr := holder(id, func(tx *gorm.DB) error {
		var read counter
		require.NoError(b, tx.Take(&read, id).Error)
		nextDone = make(chan error, 1)
		go func() {
			start := time.Now()
			err := next(id, increment(id))
			waited = time.Since(start)
			nextDone <- err
		}()
		frozen.freeze()

		if guard == versionCheck {
			tx = tx.Where("total = ?", read.Total)
		}
		write := tx.Model(&read).Update("total", read.Total+1)
		if write.Error == nil && write.RowsAffected == 0 {
			return errStale
		}
		return write.Error
	})
	require.NotNil(b, nextDone, "%s did not lock: %v", c.name, holderErr)
	require.NoError(b, <-nextDone, c.name)

	commits, outcome := 2, "commits"
	if errors.Is(holderErr, errUnlock) {
		outcome = "commits, then learns that its lease ended"
	} else if holderErr != nil {
		commits, outcome = 1, "fails, and writes nothing"
	}
	lost := r.lost(b, commits)
	fmt.Printf("| %s | %s | %.1f s | %d | %s |\n", c.name, guard, waited.Seconds(), lost, outcome)
	if c.server == "" || guard != none {
		require.Zero(b, lost, "%s lost an update, and its holder got: %v", c.name, holderErr)
	}
}

// freeze is what the servers see of a stopped process: its connections stay open, and it sends
// nothing. Only etcd's client would send in the background, to renew its lease.
func (p process) freeze() {
	if p.link != nil {
		p.link.stalled.Lock()
		defer p.link.stalled.Unlock()
	}
	time.Sleep(freezeTime)
}
