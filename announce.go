package applock

// Announce publishes a lock's name where the server shows only a hash, so that [Inspect] in another
// process can read it. It costs no round trip. It is off by default, as the server's other users
// can then read the name too.
//
// On PostgreSQL the names go in front of application_name, as many as fit in its 63 bytes, until
// the transaction ends or the session lock is released. On MySQL a name can be read while an
// announcing caller waits for it. SQL Server shows names anyway.
func Announce() Option { return setting(func(c *config) { c.Announce = true }) }
