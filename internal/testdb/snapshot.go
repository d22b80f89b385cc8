package testdb

import (
	"errors"
	"fmt"
	"os"
	"strings"
)

const snapshotVariable = "APPLOCK_TEST_SQLSERVER_RCSI"

// snapshotSetting returns the READ_COMMITTED_SNAPSHOT to give a new SQL Server database: "ON",
// "OFF", or "" to keep the server's default.
func snapshotSetting(babelfish bool) (string, error) {
	value := os.Getenv(snapshotVariable)
	switch strings.ToLower(strings.TrimSpace(value)) {
	case "":
		return "", nil
	case "on", "true", "t", "yes", "y", "1":
		if babelfish { // it has no such setting, and always reads as with it on
			return "", nil
		}
		return "ON", nil
	case "off", "false", "f", "no", "n", "0":
		if babelfish {
			return "", errors.New(snapshotVariable + " is off, but Babelfish cannot turn READ_COMMITTED_SNAPSHOT off")
		}
		return "OFF", nil
	default:
		return "", fmt.Errorf("%s is %q; it must be on or off (or true, false, yes, no, 1, 0)", snapshotVariable, value)
	}
}
