package applock

import (
	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/txstate"
)

// optionSet has a bit for each option that some calls ignore; see [Option].
type optionSet uint8

const (
	timeoutOption optionSet = 1 << iota
	retryOption
	isolationOption
	allowStaleOption
	strictOption
	heartbeatOption
)

var optionNames = []string{"Timeout", "Retry", "Isolation", "AllowStaleSnapshot", "StrictOrder", "Heartbeat"}

// warnIgnored logs each of the given options that r has no use for.
func warnIgnored(route acquire.Route, r acquire.Request, given optionSet) {
	switch {
	case given == 0:
	case r.Owner == engine.Session:
		warn(route, given&(isolationOption|allowStaleOption|strictOption), "on a session lock, which has no transaction")
	case route.Joined != nil:
		if open := txstate.Of(route.Joined); open != nil && open.Level() == r.Isolation {
			given &^= isolationOption
		}
		warn(route, given&(isolationOption|retryOption), "in a transaction that is already open; give it to the call that begins the transaction")
		fallthrough
	default:
		warn(route, given&heartbeatOption, "on a transaction's lock; only session locks have a heartbeat")
	}
}

func warn(route acquire.Route, ignored optionSet, where string) {
	for i, name := range optionNames {
		if ignored&(1<<i) != 0 {
			route.Warn(name + " has no effect " + where)
		}
	}
}
