package testdb

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Delay waits on a kernel timer: time.Sleep can be a millisecond late, as Go's poller waits
// in whole milliseconds, and spinning would take the processor from a benchmark.
func Delay(d time.Duration) {
	if d <= 0 {
		return
	}
	end := time.Now().Add(d)
	if fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC); err == nil {
		timer := os.NewFile(uintptr(fd), "timer")
		defer func() { _ = timer.Close() }()
		if unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(d))}, nil) == nil {
			_, _ = timer.Read(make([]byte, 8))
		}
	}
	time.Sleep(time.Until(end)) // nothing is left, unless the timer failed
}
