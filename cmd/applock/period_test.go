//go:build unix

package main

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/once"
)

// century is a period that does not end during a test.
const century = 100 * 365 * 24 * time.Hour

var perCentury = []string{"-once-per", century.String()}

func (o operator) oncePerCentury(script string, flags ...string) result {
	return o.applock(slices.Concat([]string{"run", "job"}, perCentury, flags, []string{"--", "sh", "-c", script})...)
}

func TestOncePerRunsUntilTheCommandHasSucceeded(t *testing.T) {
	onEachServer(t, func(o operator) {
		assert.Equal(o, result{3, "ran\n", ""}, o.oncePerCentury("echo ran; exit 3"))
		first := o.start("echo; cat", perCentury...)
		assert.ErrorIs(o, o.try("job"), applock.ErrTimeout, "a run without -once-per must wait too")
		assert.Equal(o, result{exitBusy, "", "applock: \"job\" is busy\n"}, o.oncePerCentury("echo ran", "-timeout", "0"))
		second := o.startWaiting(o.echo(perCentury...))
		require.NoError(o, first.input.Close())
		code, _ := first.end()
		assert.Zero(o, code)
		assert.Equal(o, result{}, second())

		assert.Equal(o, result{stdout: "ran\n"}, o.oncePerCentury("echo ran", "-once-table", "other"))
		o.hold("job")
		assert.Equal(o, result{}, o.oncePerCentury("echo ran", "-timeout", "0"))
		ran, err := once.Tick(o.pool(), "job", time.Now().Truncate(century), func(context.Context) error { return nil })
		assert.NoError(o, err)
		assert.False(o, ran, "a program shares the record")
	})
}

func TestOncePerLeavesThePeriodOpenAfterALoss(t *testing.T) {
	onEachServer(t, func(o operator) {
		o.needsListing()
		first := o.start("trap 'exit 0' TERM; echo; while :; do sleep 0.05; done", perCentury...)
		o.letAge()
		require.Zero(o, o.applock("kill", "-yes", "cron:job").code)
		code, _ := first.end()
		assert.Equal(o, exitLost, code)
		assert.Equal(o, result{stdout: "ran\n"}, o.oncePerCentury("echo ran"))
	})
}

func TestOncePerGoesByTheDatabasesClock(t *testing.T) {
	t.Parallel()
	o := operator{t, testdb.New(t, testdb.MySQL)}
	noon := time.Date(2020, 1, 1, 12, 0, 0, 0, time.UTC).Unix()
	var outputs []string
	for _, second := range []int64{-1, 0, 3599, 3600} {
		dsn := fmt.Sprint(o.DSN, "&timestamp=", noon+second) // the session's clock
		r := o.applock("run", "-dsn", dsn, "-once-per", "1h", "job", "--", "printf", "ran")
		require.Zero(t, r.code, r.stderr)
		outputs = append(outputs, r.stdout)
	}
	assert.Equal(t, []string{"ran", "ran", "", "ran"}, outputs)
}
