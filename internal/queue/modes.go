package queue

import "github.com/gorm-applock/applock/internal/lock"

// modeSet has one bit for each mode.
type modeSet uint8

func (s modeSet) has(mode lock.Mode) bool { return s&(1<<mode) != 0 }

// conflicts returns the modes that cannot be held together with mode.
func conflicts(mode lock.Mode) (s modeSet) {
	for other := range lock.Requestable {
		if !mode.Compatible(other) {
			s |= 1 << other
		}
	}
	return s
}

// behind returns the modes that must stay behind a queued entry in mode.
func behind(mode lock.Mode) modeSet { return conflicts(mode) | 1<<mode }

// modeCounts counts entries by mode.
type modeCounts [lock.Requestable]int

func (c *modeCounts) modes() (s modeSet) {
	for mode, n := range c {
		if n > 0 {
			s |= 1 << mode
		}
	}
	return s
}

// allow reports whether mode is compatible with every counted entry.
func (c *modeCounts) allow(mode lock.Mode) bool { return c.modes()&conflicts(mode) == 0 }
