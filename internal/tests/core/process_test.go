package core_test

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
	"github.com/gorm-applock/applock/internal/tests/world"
)

const (
	workerDSNVariable    = "APPLOCK_WORKER_DSN"
	workerEngineVariable = "APPLOCK_WORKER_ENGINE"
	incrementsPerProcess = 50
)

func TestProcessesReadThenWriteInTurn(t *testing.T) {
	world.Each(t, func(w *world.World) {
		w.CreateCounter()
		world.InParallel(3, func(int) {
			worker := exec.Command(os.Args[0])
			worker.Env = append(os.Environ(), workerDSNVariable+"="+w.DSN, workerEngineVariable+"="+string(w.Engine))
			output, err := worker.CombinedOutput()
			assert.NoError(w, err, "%s", output)
		})
		assert.Equal(w, 3*incrementsPerProcess, w.Total())
	})
}

func incrementInProcess(dsn string) (exitCode int) {
	db, err := gorm.Open(testdb.Dialector(testdb.Engine(os.Getenv(workerEngineVariable)), dsn), &gorm.Config{Logger: logger.Discard})
	if err == nil {
		err = db.Use(applock.New(applock.Timeout(world.Patience)))
	}
	for i := 0; i < incrementsPerProcess && err == nil; i++ {
		err = applock.WithAppLock(db, "counter", world.Increment)
	}
	if err != nil {
		fmt.Println(err)
		return 1
	}
	return 0
}
