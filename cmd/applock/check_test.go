package main

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
)

func (o operator) check(args ...string) (code int, report checkReport, byTopic map[string]finding) {
	r := o.applock(append([]string{"check", "-json"}, args...)...)
	require.NoError(o, json.Unmarshal([]byte(r.stdout), &report), r.stderr)
	byTopic = map[string]finding{}
	for _, f := range report.Findings {
		byTopic[f.Topic] = f
	}
	return r.code, report, byTopic
}

func TestCheckDescribesAServerThatLocks(t *testing.T) {
	onEachServer(t, func(o operator) {
		code, report, found := o.check()
		assert.Equal(o, []any{0, true}, []any{code, report.OK}, report.Refusal)
		assert.Equal(o, finding{Topic: "role", Value: "primary"}, found["role"])
		assert.NotEmpty(o, found["server"].Value)
		assert.NotEmpty(o, found["isolation"].Value)
		assert.NotEmpty(o, found["frozen holder"].Advice)
		assert.Contains(o, found["commits"].Advice, "synchronous")
		assert.Regexp(o, `(?s)^server +\w.*\n +-> .*\nlocks +work\n$`, o.applock("check").stdout)
		assert.Equal(o, exitUsage, o.applock("check", "name").code)
	})
}

func TestCheckAdvisesALockTableOnGaleraUntilItHasOne(t *testing.T) {
	t.Parallel()
	o := operator{t, testdb.NewGalera(t).Nodes[0]}
	code, _, found := o.check()
	assert.Equal(t, exitFailure, code)
	assert.Contains(t, found["role"].Advice, "LockTable")

	o.createTables(inTable...)
	code, report, found := o.check(inTable...)
	assert.Zero(t, code, report.Refusal)
	assert.Equal(t, finding{Topic: "role", Value: "Galera node"}, found["role"])
}

func TestCheckAndLsTellAStandbyFromThePrimary(t *testing.T) {
	t.Parallel()
	for _, e := range []testdb.Engine{testdb.Postgres, testdb.MySQL} {
		t.Run(string(e), func(t *testing.T) {
			t.Parallel()
			pair := testdb.NewPair(t, e, testdb.Synchronous)
			code, _, found := operator{t, pair.Primary}.check()
			assert.Zero(t, code)
			assert.Empty(t, found["commits"].Advice, found["commits"].Value)

			standby := operator{t, pair.Standby}
			code, report, found := standby.check()
			assert.Equal(t, []any{exitFailure, false}, []any{code, report.OK})
			assert.Contains(t, report.Refusal, "replica")
			assert.Contains(t, found["role"].Advice, "primary")
			assert.Contains(t, standby.applock("check").stdout, "REFUSED")
			assert.Contains(t, standby.applock("ls").stderr, "is a replica")
			assert.Contains(t, standby.applock("ls", "a").stderr, "is a replica")
			if e == testdb.Postgres {
				_, report, found = operator{t, pair.Pgpool(t)}.check()
				assert.Equal(t, []any{true, "Pgpool-II", "primary"}, []any{report.OK, found["proxy"].Value, found["role"].Value}, report.Refusal)
			}
		})
	}
}
