package mysql

import (
	"reflect"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
)

// Error numbers.
const (
	mysqlAccessDenied     = 1227
	mysqlLockTimeout      = 1205
	mysqlDeadlock         = 1213
	mysqlInterrupted      = 1317
	mysqlOutOfRange       = 1690
	mysqlUserLockDeadlock = 3058
	mysqlStatementTimeout = 3024
	mariaRecordChanged    = 1020
	mariaStatementTimeout = 1969
)

func (*Engine) Classify(err error) engine.Fault {
	switch mysqlNumber(err) {
	case mysqlLockTimeout, mysqlDeadlock, mysqlUserLockDeadlock:
		return engine.Transient
	case mariaRecordChanged:
		return engine.Stale
	case mysqlOutOfRange:
		if strings.Contains(err.Error(), "'exp(") {
			return engine.Fenced
		}
	}
	return engine.Other
}

func (*Engine) Deadlocked(err error) bool { return mysqlNumber(err) == mysqlDeadlock }

func (m *Engine) CommitRefused(err error) bool { return m.Classify(err) == engine.Transient }

// mysqlNumber reads the server's error number, for which the driver has a field
// but no method.
func mysqlNumber(err error) uint64 {
	switch wrapper := err.(type) { //nolint:errorlint // this is the walk that errors.As does
	case interface{ Unwrap() error }:
		return mysqlNumber(wrapper.Unwrap())
	case interface{ Unwrap() []error }:
		var number uint64
		for _, inner := range wrapper.Unwrap() {
			number = max(number, mysqlNumber(inner))
		}
		return number
	}
	if v := reflect.Indirect(reflect.ValueOf(err)); v.Kind() == reflect.Struct && v.Type().Name() == "MySQLError" {
		return v.FieldByName("Number").Uint()
	}
	return 0
}
