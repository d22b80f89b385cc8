package outbox_test

import (
	"bufio"
	"context"
	"fmt"
	"go/version"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/outbox"
)

// buildRelease builds this package's test program, which can act as a relay, at a commit.
func buildRelease(t *testing.T, commit string) (program string) {
	dir := t.TempDir()
	archive, program := filepath.Join(dir, "source.tar"), filepath.Join(dir, "relay")
	for _, args := range [][]string{
		{"git", "-C", "..", "archive", "-o", archive, commit},
		{"tar", "-C", dir, "-xf", archive},
		{"go", "-C", dir, "test", "-vet=off", "-c", "-o", program, "./outbox"},
	} {
		output, err := exec.Command(args[0], args[1:]...).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	return program
}

// startReleased runs a release's relay, which sends the ID of each message to delivered.
func startReleased(t *testing.T, program string, d *testdb.Database, delivered chan<- string) {
	relay := exec.CommandContext(t.Context(), program)
	relay.Env = append(os.Environ(), "OUTBOX_TEST_ROLE=relay", "OUTBOX_TEST_ENGINE="+string(d.Engine), "OUTBOX_TEST_DSN="+d.DSN)
	_, err := relay.StdinPipe()
	require.NoError(t, err)
	output, err := relay.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, relay.Start())
	t.Cleanup(func() { _ = relay.Wait() })
	go func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			delivered <- lines.Text()
		}
	}()
}

func TestBesideTheRelayOfEachRelease(t *testing.T) {
	if os.Getenv("APPLOCK_TEST_FULL") == "" {
		t.Skip("it builds the releases from the git history; set APPLOCK_TEST_FULL=1")
	}
	for format, commit := range map[string]string{"v1": "27e5a04", "v2": "ff9a79f"} {
		t.Run(commit, func(t *testing.T) {
			if format == "v1" && version.Compare(runtime.Version(), "go1.26") < 0 {
				t.Skip("that release needs Go 1.26")
			}
			program := buildRelease(t, commit)
			testdb.Each(t, func(t *testing.T, d *testdb.Database) {
				createReleased(t, d, format)
				db, headers := d.Open(t), map[string]string{"tenant": "acme"}
				byOld, byNew := make(chan string, 100_000), make(chan string, 100_000)
				startReleased(t, program, d, byOld)
				add(t, db, outbox.Message{ID: "before"})
				require.Equal(t, "before", receive(t, byOld))
				awaitBacklog(t, db, 0, 0)

				require.NoError(t, outbox.Migrate(db))
				traced := withHeaders(db, headers)
				require.NoError(t, addAfter(traced, time.Hour, outbox.Message{ID: "canceled", Key: "c"}))
				add(t, traced, outbox.Message{ID: "behind", Key: "c"})
				requireCancel(t, true, db, "canceled")
				require.Equal(t, "behind", receive(t, byOld))
				awaitBacklog(t, db, 0, 0)

				start(t, db, func(ctx context.Context, m outbox.Message) error {
					assert.Equal(t, headers, outbox.DeliveryOf(ctx).Headers)
					byNew <- m.ID
					return nil
				})
				missing := map[string]bool{}
				for round := 0; len(byOld) == 0 || len(byNew) == 0 || round < 5; round++ {
					require.Less(t, round, 200, "one relay does all the work")
					msgs := numbered("k", 5, 10)
					for i := range msgs {
						msgs[i].ID = fmt.Sprint(round, ".", i)
						missing[msgs[i].ID] = true
					}
					add(t, traced, msgs...)
					awaitBacklog(t, db, 0, 0)
				}
				for len(missing) > 0 {
					select {
					case id := <-byOld:
						delete(missing, id)
					case id := <-byNew:
						delete(missing, id)
					case <-time.After(patience):
						t.Fatalf("not delivered: %v", missing)
					}
				}
			})
		})
	}
}
