package mysql

import "gorm.io/gorm"

// Writable is an SQL condition that is false on a read-only server, also for a user who may write there.
const Writable = "CONCAT(@@read_only) IN ('0', 'OFF') AND NOT @@innodb_read_only"

// Number returns the server's number for an error, or 0.
func Number(err error) uint64 { return mysqlNumber(err) }

// IsMariaDB reports whether GORM's driver has found MariaDB.
func IsMariaDB(dialector gorm.Dialector) bool { return isMariaDB(dialector) }
