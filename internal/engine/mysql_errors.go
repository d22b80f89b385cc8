package engine

import (
	"reflect"
	"strings"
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

func (*mysql) Classify(err error) Fault {
	switch mysqlNumber(err) {
	case mysqlLockTimeout, mysqlDeadlock, mysqlUserLockDeadlock:
		return Transient
	case mariaRecordChanged:
		return Stale
	case mysqlOutOfRange:
		if strings.Contains(err.Error(), "'exp(") {
			return Fenced
		}
	}
	return Other
}

// MayRollBack reports whether err is one with which MySQL may roll a whole transaction back.
func MayRollBack(err error) bool { return new(mysql).Classify(err) != Other }

func (m *mysql) CommitRefused(err error) bool { return m.Classify(err) == Transient }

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
