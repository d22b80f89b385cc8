package applock

import "reflect"

// ReportOnly is an option of [New] for trying model locks on a running service. The writes of the
// given models, or of all if none is given, run exactly as in plain GORM: with no model lock, wait,
// refusal or added condition. Each sends the observers one [EventReport], which says what would have
// been locked or refused. That can cost one more read. If the read fails, the write and its
// transaction go on.
//
// It also follows each transaction. If that would take a name out of order, or after it has locked rows
// that no name guards, the observers get an [EventOrder], whose error has both lines of code and the
// remedy. A write to such a model's table through another struct, or none, gets a report with an error.
//
// [WithAppLock], [WithRecordLock], [LockInBatches] and [Lock] still lock.
//
// The names of locking reads are not followed. On SQL Server without READ_COMMITTED_SNAPSHOT, a
// subquery on rows that the transaction has written makes the read wait for a second, and the
// report has an error.
func ReportOnly(models ...any) Option {
	var types []reflect.Type
	for _, m := range models {
		t := reflect.TypeOf(m)
		for t != nil && (t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice || t.Kind() == reflect.Array) {
			t = t.Elem()
		}
		if t == nil || t.Kind() != reflect.Struct {
			return invalidOption("ReportOnly(%T) needs a model, such as &Invoice{}", m)
		}
		types = append(types, t)
	}
	return pluginSetting("ReportOnly", func(c *config) {
		c.plugin.locker.ReportOnly = append(c.plugin.locker.ReportOnly, types...)
		c.plugin.locker.ReportAll = c.plugin.locker.ReportAll || len(types) == 0
	})
}
