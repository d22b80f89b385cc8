//go:build !linux

package testdb

import "time"

func Delay(d time.Duration) { time.Sleep(d) }
