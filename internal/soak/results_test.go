package soak_test

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"
)

// results are those of a run that left no leak, as a leak ends the test sooner.
type results struct {
	*history
	server       string
	faults       map[string][]time.Duration
	run, checked time.Duration
	violations   []error
}

// tables has the rows of the tables in docs/soak.md.
func (r results) tables() string {
	outcomes, byPath := map[outcome]int{}, map[path]int{}
	var aborted, timedOut, faults int
	for _, o := range r.operations {
		outcomes[o.outcome()]++
		switch {
		case o.outcome() == acknowledged:
			byPath[o.Path]++
		case o.outcome() != failed:
		case o.Transfer.Abort:
			aborted++
		case slices.ContainsFunc(o.attempts, func(a attempt) bool { return a.TimedOut }):
			timedOut++
		}
	}
	for _, times := range r.faults {
		faults += len(times)
	}
	byName, byID := r.terms()
	slotTerms := byName[semaphoreName]

	var text strings.Builder
	row := func(label string, value any) { fmt.Fprintf(&text, "\n| %s | %v |", label, value) }
	row("Server", r.server)
	row("Faults", faults)
	row("Operations sent", len(r.operations))
	row("Acknowledged", outcomes[acknowledged])
	row("Found the name busy", outcomes[busy])
	row("Failed on purpose", aborted)
	row("Timed out", timedOut)
	row("Failed otherwise", outcomes[failed]-aborted-timedOut)
	row("Commit unknown", outcomes[commitUnknown])
	row("Worker killed", outcomes[workerKilled])
	row("Transfers committed", len(r.ledger))
	row("Messages delivered", len(r.deliveries))
	row("`AfterCommit` functions run", len(r.afterCommits))
	row("Session locks that wrote", len(byID)-len(slotTerms))
	row("Slots that wrote", len(slotTerms))
	row("Most slots held at once", len(r.mostSlotHolders(slotTerms)))
	row("Terms of the leader", len(byName[leaderName]))
	row("`ErrLockLost`", r.locksLost)
	row("Time to run", r.run.Round(time.Second))
	row("Time to check", r.checked.Round(time.Millisecond))
	row("Violations", len(r.violations))
	row("Leaks", 0)
	text.WriteString("\n\nacknowledged, by path:")
	for _, p := range allPaths {
		row(string(p), byPath[p])
	}
	text.WriteString("\n\nfaults, by kind, and the time that they took in all:")
	for _, name := range slices.Sorted(maps.Keys(r.faults)) {
		var total time.Duration
		for _, took := range r.faults[name] {
			total += took
		}
		row(name, fmt.Sprintf("%d | %s", len(r.faults[name]), total.Round(time.Millisecond)))
	}
	text.WriteString("\n\nfailed attempts, by error:")
	failures := r.failures()
	for _, message := range slices.Sorted(maps.Keys(failures)) {
		row(message, failures[message])
	}
	return text.String()
}

// particulars are the names, times and addresses in a message.
var particulars = regexp.MustCompile(`"[^"]*"|\[[^\]]*\]|applock_\w+|[\d.]+[µm]?s\b|(127\.0\.0\.1|account|shard):\d+`)

// failures counts the messages, for a reader to see whether the faults explain them all.
func (r results) failures() map[string]int {
	counts := map[string]int{}
	for _, o := range r.operations {
		for _, a := range o.attempts {
			if a.Error != "" {
				counts[strings.Join(strings.Fields(particulars.ReplaceAllString(a.Error, "_")), " ")]++
			}
		}
	}
	return counts
}
