package mysql

import (
	"context"
	"database/sql"
	"encoding/hex"
	"strconv"

	"github.com/gorm-applock/applock/internal/engine"
)

// placeID is the database and the server on which a statement ran.
type placeID struct {
	database string
	id       int64
}

// place is where the next statement is assumed to run. A name's hash depends on the database, and
// what must be checked before a lock on the server.
type place struct {
	placeID
	*server
}

const (
	mysqlDatabase = "CAST(IFNULL(DATABASE(), '') AS BINARY)"
	mysqlServerID = "CRC32(CONCAT_WS('/', @@hostname, @@port, @@version))"
	mysqlPlace    = mysqlDatabase + ", " + mysqlServerID
)

func (at place) condition() string {
	return mysqlDatabase + " = x'" + hex.EncodeToString([]byte(at.database)) + "' AND " + mysqlServerID + " = " + strconv.FormatInt(at.id, 10)
}

// inPlace calls send, whose statement does nothing unless it runs in the place that it is given, and
// tells where it did run. That takes a second try if the place is not the last one.
func (m *Engine) inPlace(ctx context.Context, c engine.Conn, send func(at place, actual *placeID) error) error {
	const unknownVariable = 1193
	at := m.last.Load()
	for tries := 0; ; tries++ {
		if at == nil {
			at = &place{placeID{id: -1}, &server{}}
		}
		actual := at.placeID
		err := send(*at, &actual)
		if mysqlNumber(err) == unknownVariable && tries == 0 { // another server's, or that of a plugin that has gone
			m.servers.Clear()
			at = nil
			continue
		} else if err != nil || actual == at.placeID {
			return err
		}
		s, err := m.serverOf(ctx, c, actual.id)
		if err != nil {
			return err
		}
		at = &place{actual, s}
		m.last.Store(at)
	}
}

// evaluate returns the integer expression that build makes for the connection's place.
func (m *Engine) evaluate(ctx context.Context, c engine.Conn, build func(place) string) (value sql.NullInt64, _ error) {
	err := m.inPlace(ctx, c, func(at place, actual *placeID) error {
		query := "SELECT " + mysqlPlace + ", IF(" + at.condition() + ", " + build(at) + ", NULL) LIMIT 1" // past sql_select_limit
		return c.Row(ctx, query, &actual.database, &actual.id, &value)
	})
	return value, err
}
