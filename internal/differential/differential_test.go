// Package differential checks that a model lock never changes what a statement does. It runs
// generated statements on twin databases, with and without the plugin, and compares them.
//
//	go test ./internal/differential -seed 1000 -rounds 500
//
// A round is one schema and set-up. It depends on its seed alone, so -seed N -rounds 1 repeats it.
package differential

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strings"
	"testing"

	mssql "github.com/microsoft/go-mssqldb"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

var (
	firstSeed  = flag.Uint64("seed", 0, "the seed of the first round")
	rounds     = flag.Uint64("rounds", uint64(len(models)), "how many rounds to run; they take the models in turn")
	statements = flag.Int("statements", world.Size(8, 25), "how many statements a round runs")
)

func TestMain(m *testing.M) { os.Exit(testdb.Main(m)) }

func TestSameAsPlainGORM(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d *testdb.Database) {
		other := testdb.New(t, d.Engine)
		var ran, wrote int
		for seed := *firstSeed; seed < *firstSeed+*rounds; seed++ {
			t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
				r := rand.New(rand.NewPCG(seed, 0))
				s := newSchema(t, r, seed, d)
				plain, locked := newTwin(t, d, s, false), newTwin(t, other, s, true)
				for range *statements {
					ran++
					if compare(t, plain, locked, r.Uint64()) {
						wrote++
					}
				}
			})
		}
		// Twins would also agree on statements that all fail or match nothing.
		if t.Logf("%d of %d statements changed rows", wrote, ran); ran >= 100 && wrote*4 < ran {
			t.Error("too few statements changed rows")
		}
	})
}

// compare runs one generated statement on both twins, and reports whether it changed rows.
func compare(t *testing.T, plain, locked *twin, seed uint64) (wrote bool) {
	want, got := plain.run(t, seed), locked.run(t, seed)
	faults := differences(plain.schema, want, got)
	if plain.schema.babelfish && strings.Contains(strings.Join(want.sql, " "), "MERGE INTO") {
		faults = nil // it has no MERGE
	}
	if len(faults) > 0 {
		t.Errorf("%s: %s\nschema: %s\nrows before:%s\nplain GORM sent:%s\nwith the plugin:%s\nlocked: %+q",
			want.form, strings.Join(faults, "\n"), plain.schema, list(want.before.texts()), list(want.sql), list(got.sql), got.grantedNames())
	}
	if len(faults) > 0 || errorText(want.err) != errorText(got.err) || repeatedUpsert(got) {
		// The twins' key generators may now differ.
		plain.createTables(t)
		locked.createTables(t)
	}
	return len(want.before.changes(want.after)) > 0
}

// differences lists how a statement with the plugin departs from the same one without.
func differences(s *schema, want, got outcome) (faults []string) {
	if got.mayRefuse && errors.Is(got.err, applock.ErrUnsupported) {
		if changes := got.before.changes(got.after); len(changes) > 0 {
			return []string{"a refusal changed rows:" + list(changes.texts())}
		}
		return nil
	}
	if errorText(want.err) != errorText(got.err) {
		return []string{fmt.Sprintf("error: want %v, got %v", want.err, got.err)}
	}
	differ := func(what string, want, got any) {
		if want, got := ascii(fmt.Sprint(want)), ascii(fmt.Sprint(got)); want != got {
			faults = append(faults, fmt.Sprintf("%s: want %s, got %s", what, want, got))
		}
	}
	differ("RowsAffected", want.affected, got.affected)
	if repeatedUpsert(got) {
		return append(faults, lockFaults(s, got)...)
	}
	differ("returned values", want.returned, got.returned)
	differ("hooks and callbacks", want.calls, got.calls)

	missing, extra := want.after.without(got.after), got.after.without(want.after)
	if s.skipTransaction && got.err != nil {
		// Locks need a transaction, so a failed write keeps less of its work than one with none.
		missing, extra = missing.without(want.after.without(want.before)), extra.without(got.before)
	}
	if len(missing)+len(extra) > 0 {
		faults = append(faults, "rows: missing"+list(missing.texts())+"\nand unexpected"+list(extra.texts()))
	}
	return append(faults, lockFaults(s, got)...)
}

func lockFaults(s *schema, got outcome) []string {
	if names := s.unlocked(got.before, got.after, got.wasGranted); len(names) > 0 {
		return []string{fmt.Sprintf("not locked: %+q", names)}
	} else if len(got.notHeld) > 0 {
		return []string{fmt.Sprintf("not held at the commit: %+q", got.notHeld)}
	}
	return nil
}

// repeatedUpsert reports whether MySQL's upsert met a row on a key that it did not name, and was sent
// again. The first try uses up values of AUTO_INCREMENT, so the twins' new keys cannot be compared.
func repeatedUpsert(got outcome) bool {
	return strings.Contains(strings.Join(got.sql, " "), "information_schema.STATISTICS")
}

// databaseName differs between the twins, and SQL Server quotes it in some errors.
var databaseName = regexp.MustCompile(`\bapplock_[a-z2-7]{12}\b`)

// errorText leaves out where SQL Server or Babelfish found a syntax error, as a look-up has it
// elsewhere. GORM's own SQL for a list of composite keys is not T-SQL.
func errorText(err error) string {
	if err == nil {
		return ""
	}
	const syntaxClass = 15
	if raised := (mssql.Error{}); errors.As(err, &raised) && raised.Class == syntaxClass {
		return "syntax error"
	}
	text, _, _ := strings.Cut(err.Error(), " syntax error near ")
	return databaseName.ReplaceAllString(text, "database")
}

func list(lines []string) string {
	return ascii(strings.Join(append([]string{""}, lines...), "\n  "))
}

// ascii escapes text so that its Unicode forms look different.
func ascii(text string) string {
	var out strings.Builder
	for _, r := range text {
		if r > '~' || r < '\n' {
			fmt.Fprintf(&out, `\u%04x`, r)
		} else {
			out.WriteRune(r)
		}
	}
	return out.String()
}
