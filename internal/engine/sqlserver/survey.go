package sqlserver

import (
	"context"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
)

const tsqlSurvey = `SELECT CAST(@@VERSION AS nvarchar(400)), CAST(DATABASEPROPERTYEX(DB_NAME(), 'Updateability') AS nvarchar(128)),
CAST(is_read_committed_snapshot_on AS int) FROM sys.databases WHERE name = DB_NAME()`

func (Engine) Survey(ctx context.Context, c engine.Conn) ([]engine.Finding, error) {
	var version, updateability string
	var snapshot bool
	if err := c.Row(ctx, tsqlSurvey, &version, &updateability, &snapshot); err != nil {
		return nil, err
	}
	version, _, _ = strings.Cut(version, "\n")
	readOnly := updateability == "READ_ONLY"
	return []engine.Finding{
		{Topic: "server", Value: strings.TrimSpace(version)},
		engine.Finding{Topic: "role", Value: map[bool]string{false: "primary", true: "secondary or read-only"}[readOnly]}.Advise(readOnly, engine.AdvisePrimary),
		engine.Finding{Topic: "isolation", Value: "READ_COMMITTED_SNAPSHOT is " + map[bool]string{false: "off", true: "on"}[snapshot]}.Advise(!snapshot,
			"Turn it on, so that a plain read does not wait for a writer."),
		{Topic: "frozen holder", Value: "no setting ends one", Advice: "Watch the age of locks, and end a frozen holder with applock kill."},
		{Topic: "commits", Value: "not read, as that needs VIEW SERVER STATE", Advice: engine.AdviseSynchronous},
	}, nil
}
