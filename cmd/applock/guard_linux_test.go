package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCommandEndsWhenRunAndEveryCopyOfItAreKilled(t *testing.T) {
	o := onPostgres(t)
	j := o.start(stubborn)
	require.Equal(o, exitBusy, o.applock("run", "-timeout", "0", "job", "--", "true").code)
	own, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", j.Process.Pid))
	require.NoError(o, err)
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", j.Process.Pid))
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			if program, _ := os.Readlink("/proc/" + child + "/exe"); program == own {
				pid, err := strconv.Atoi(child)
				require.NoError(o, err)
				require.NoError(o, syscall.Kill(pid, syscall.SIGKILL))
			}
		}
	}
	require.NoError(o, j.Process.Kill())
	_, output := j.end()
	assert.Empty(o, output)
}
