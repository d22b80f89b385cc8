package main

import (
	"bufio"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/engine"
)

const killHelp = `Usage: applock kill [flags] name
       applock kill [flags] -session id [name]

Shows the holders of a name, or one session, and ends them if you agree. A key from ls does for
the name. The server rolls a session's transaction back and frees all its locks. Session locks
share connections, so ending one can end others of the same process.

With -lock-table it revokes the name's lease. The holder stops at its next heartbeat, and the name is
free when the lease would have expired.

A session that has moved on to other work while you were reading is left alone.
The exit code is 0 only if all the sessions shown were ended.
`

func kill(flags *flag.FlagSet) func(invocation) error {
	session := flags.Int64("session", 0, "end the session with this `id`, from ls")
	yes := flags.Bool("yes", false, "do not ask")
	return func(in invocation) error {
		names := in.names()
		if len(names) > 1 || len(names) == 0 && *session == 0 {
			return usageError("kill takes one name, or -session; run applock kill -h")
		}
		db, err := in.connectForSessions()
		if err != nil {
			return err
		}
		targets, others, err := findTargets(db, names, *session)
		if errors.Is(err, errNobody) && in.lockTable != "" {
			return fmt.Errorf("%w as a lease; a lock table does not show transactions", err)
		} else if err != nil {
			return err
		}
		if err := showTargets(targets, others); err != nil {
			return err
		}
		if *yes && *session == 0 && slices.ContainsFunc(targets, func(t applock.LockInfo) bool { return t.Inexact }) {
			return errors.New("nothing was ended: the server shows only part of the name, so these may hold another; choose with -session")
		}
		if !*yes && !confirmed() {
			return errors.New("nothing was ended; answer y, or pass -yes")
		}
		var failures []error
		for _, t := range targets {
			if err := applock.Terminate(db, t); err != nil {
				failures = append(failures, err)
			} else if isLease(t) {
				fmt.Println("Revoked the lease. The name is free when it expires.")
			} else {
				fmt.Printf("Ended session %d.\n", t.SessionID)
			}
		}
		return errors.Join(failures...)
	}
}

var errNobody = errors.New("nobody holds")

func isLease(info applock.LockInfo) bool {
	return info.SessionID == 0 && info.Owner == engine.Session.String()
}

// findTargets returns an entry for each session or lease to end, and the other locks of those sessions.
func findTargets(db *gorm.DB, names []string, session int64) (targets, others []applock.LockInfo, err error) {
	all, err := inspect(db)
	if err != nil {
		return nil, nil, err
	}
	candidates := all
	if len(names) > 0 {
		if candidates, err = applock.Inspect(db, names[0]); failed(err) {
			return nil, nil, err
		} else if len(candidates) == 0 {
			candidates = withKey(all, names[0])
		}
	}
	chosen := map[int64]string{}
	for _, info := range candidates {
		if isLease(info) && session == 0 {
			targets = append(targets, info)
		} else if _, have := chosen[info.SessionID]; !have && (session == 0 && info.Granted || session != 0 && info.SessionID == session) {
			targets, chosen[info.SessionID] = append(targets, info), info.Key
		}
	}
	for _, info := range all {
		if key, ends := chosen[info.SessionID]; ends && key != info.Key && !isLease(info) {
			others = append(others, info)
		}
	}
	switch {
	case len(targets) > 0:
		return targets, others, nil
	case session != 0:
		return nil, nil, fmt.Errorf("session %d is not listed with a lock", session)
	default:
		return nil, nil, fmt.Errorf("%w %q", errNobody, names[0])
	}
}

func withKey(infos []applock.LockInfo, key string) (found []applock.LockInfo) {
	for _, info := range infos {
		if info.Key == key {
			info.Inexact = false // a key is whole, even if the name is cut short
			found = append(found, info)
		}
	}
	return found
}

func showTargets(targets, others []applock.LockInfo) error {
	if err := printTable(rowsOf(slices.Concat(targets, others))); err != nil {
		return err
	}
	sessions := slices.DeleteFunc(slices.Clone(targets), isLease)
	if len(sessions) == 0 {
		return nil
	}
	_, err := fmt.Printf("\nEnding a session rolls back its transaction and frees all its locks, also session locks that only share its connection.\n"+
		"Sessions to end: %d. Their other locks, listed above: %d.\n", len(sessions), len(others))
	return err
}

func confirmed() bool {
	fmt.Print("End them? [y/N] ")
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n')
	return slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer)))
}
