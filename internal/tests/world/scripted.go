package world

import (
	"strings"
	"testing"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
)

// Code is the reply of a lock statement with that return code.
func Code(n int) tdspeer.Reply { return tdspeer.Reply{Out: map[string]any{"code": n, "at": 0}} }

// Scripted answers the statements that contain a key, and grants all other locks.
func Scripted(t *testing.T, script map[string]tdspeer.Reply) (*World, *tdspeer.Peer) {
	t.Parallel()
	peer := tdspeer.Start(t, func(r tdspeer.Request) tdspeer.Reply {
		for key, reply := range script {
			if strings.Contains(r.SQL, key) {
				return reply
			}
		}
		if strings.Contains(r.SQL, "applock @") {
			return Code(0)
		}
		return tdspeer.Reply{}
	})
	return New(t, &testdb.Database{Engine: testdb.SQLServer, DSN: peer.DSN()}), peer
}
