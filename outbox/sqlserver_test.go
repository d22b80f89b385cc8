package outbox_test

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
	"github.com/gorm-applock/applock/outbox"
)

func scripted(t *testing.T, answer func(tdspeer.Request) tdspeer.Reply) (*gorm.DB, *tdspeer.Peer) {
	peer := tdspeer.Start(t, answer)
	return (&testdb.Database{Engine: testdb.SQLServer, DSN: peer.DSN()}).Open(t), peer
}

// SQL Server caches a plan for each text and list of declarations.
func TestFewPlansOnSQLServer(t *testing.T) {
	db, peer := scripted(t, func(tdspeer.Request) tdspeer.Reply { return tdspeer.Reply{} })
	for n := 0; n < 20_000; n += 1 + n/8 {
		text := strings.Repeat("x", n)
		add(t, db, outbox.Message{ID: text[:min(n, 128)], Topic: text[:min(n, 255)], Key: text[:min(n, 512)], Payload: []byte(text)})
	}
	plans := map[string]bool{}
	for _, r := range peer.Requests() {
		if plan := fmt.Sprint(r.SQL, r.Declarations, r.Params["stmt"], r.Params["params"]); strings.Contains(plan, "INSERT") {
			plans[plan] = true
		}
	}
	require.Len(t, plans, 2)
}

// That is the server's answer when a driver wrapper has put a comment before the procedure's name.
func TestAddWhenTheDirectCallIsRefused(t *testing.T) {
	db, peer := scripted(t, func(r tdspeer.Request) tdspeer.Reply {
		if r.SQL == "sp_executesql" {
			return tdspeer.Reply{Errors: []int32{201}}
		}
		return tdspeer.Reply{}
	})
	add(t, db, outbox.Message{Topic: "charge"})
	requests := peer.Requests()
	insert := requests[len(requests)-2]
	require.Contains(t, insert.SQL, "INSERT INTO")
	require.Equal(t, "charge", insert.Params["p2"])
}

func TestReadIsRepeatedWhenDataMoved(t *testing.T) {
	var failures, reads atomic.Int64
	db, _ := scripted(t, func(r tdspeer.Request) tdspeer.Reply {
		if strings.Contains(r.SQL, "READUNCOMMITTED") && reads.Add(1) <= failures.Load() {
			return tdspeer.Reply{Errors: []int32{601}}
		}
		return tdspeer.Reply{}
	})
	poll, err := outbox.Poller(db)
	require.NoError(t, err)
	failures.Store(2)
	require.NoError(t, poll(t.Context()))
	require.EqualValues(t, 3, reads.Load())

	failures.Store(1000)
	require.ErrorContains(t, poll(t.Context()), "601")
}
