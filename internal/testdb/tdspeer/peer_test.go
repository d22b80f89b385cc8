package tdspeer_test

import (
	"context"
	"database/sql"
	"strings"
	"testing"
	"time"

	mssql "github.com/microsoft/go-mssqldb"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gorm-applock/applock/internal/testdb/tdspeer"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func begin(t *testing.T, answer func(tdspeer.Request) tdspeer.Reply) (*tdspeer.Peer, *sql.Tx) {
	t.Helper()
	peer := tdspeer.Start(t, answer)
	db, err := sql.Open("sqlserver", peer.DSN())
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	require.NoError(t, db.Ping())
	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	return peer, tx
}

func always(reply tdspeer.Reply) func(tdspeer.Request) tdspeer.Reply {
	return func(tdspeer.Request) tdspeer.Reply { return reply }
}

func TestParametersTravelBothWays(t *testing.T) {
	long := strings.Repeat("é😀", 3000)
	answer := strings.Repeat("x", 3000)
	peer, tx := begin(t, always(tdspeer.Reply{RowsAffected: 2, Out: map[string]any{"code": -3, "text": answer, "null": nil}}))

	code, text, null, unsent := int32(-999), "", sql.NullInt64{Int64: 1, Valid: true}, int64(7)
	result, err := tx.Exec("SELECT @p1", long, "short", []byte{1, 2}, true, nil,
		sql.Named("code", sql.Out{Dest: &code}), sql.Named("text", sql.Out{Dest: &text}),
		sql.Named("null", sql.Out{Dest: &null}), sql.Named("unsent", sql.Out{Dest: &unsent}))
	require.NoError(t, err)
	require.Equal(t, []any{int32(-3), answer, false, int64(7)}, []any{code, text, null.Valid, unsent})
	rows, err := result.RowsAffected()
	require.NoError(t, err)
	require.EqualValues(t, 2, rows)
	require.NoError(t, tx.Commit())

	requests := peer.Requests()
	require.Len(t, requests, 3)
	require.Equal(t, tdspeer.Request{Kind: tdspeer.Begin}, requests[0])
	require.Equal(t, "SELECT @p1", requests[1].SQL)
	require.Contains(t, requests[1].Declarations, "@p1 nvarchar(max)")
	require.Equal(t, map[string]any{"p1": long, "p2": "short", "p3": []byte{1, 2}, "p4": true, "p5": nil,
		"code": int64(-999), "text": "", "null": int64(1), "unsent": int64(7)}, requests[1].Params)
	require.Equal(t, tdspeer.Request{Kind: tdspeer.Commit, InTransaction: true}, requests[2])
}

func TestServerRollsBack(t *testing.T) {
	_, tx := begin(t, always(tdspeer.Reply{Errors: []int32{1205, 266}, RolledBack: true}))
	_, err := tx.Exec("UPDATE t SET n = @p1, at = @p2", 1.5, time.Now())
	var raised mssql.Error
	require.ErrorAs(t, err, &raised)
	require.Len(t, raised.All, 2)
	require.EqualValues(t, 266, raised.Number)
	require.Error(t, tx.Commit())
}

func TestHangEndsOnCancellation(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	peer, tx := begin(t, func(tdspeer.Request) tdspeer.Reply {
		cancel()
		return tdspeer.Reply{Hang: true}
	})
	_, err := tx.ExecContext(ctx, "WAITFOR DELAY '01:00'")
	require.ErrorIs(t, err, context.Canceled)
	require.Equal(t, tdspeer.Request{Kind: tdspeer.Statement, SQL: "WAITFOR DELAY '01:00'", InTransaction: true}, peer.Requests()[1])
}

func TestDrop(t *testing.T) {
	_, tx := begin(t, always(tdspeer.Reply{Drop: true}))
	_, err := tx.Exec("DELETE FROM t")
	require.Error(t, err)
}

func TestDropNextCommit(t *testing.T) {
	peer, tx := begin(t, always(tdspeer.Reply{}))
	peer.AnswerNextCommit(tdspeer.Reply{Drop: true})
	require.Error(t, tx.Commit())
	require.Equal(t, tdspeer.Commit, peer.Requests()[1].Kind)
}
