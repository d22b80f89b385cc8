package lock

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCombinedModeExcludesWhoeverEitherDoes(t *testing.T) {
	for a := range Requestable {
		for b := range Requestable {
			assert.Equal(t, a.Compatible(b), b.Compatible(a))
			for rival := range Requestable {
				if !a.Compatible(rival) || !b.Compatible(rival) {
					assert.False(t, a.Combine(b).Compatible(rival), "%s and %s admit %s", a, b, rival)
				}
			}
		}
	}
}

func TestNormalizeAndMissing(t *testing.T) {
	on := func(name string, mode Mode) Lock { return Lock{Key: Key{Name: name}, Mode: mode} }
	held := Normalize([]Lock{on("b", Shared), on("a", Shared), on("b", Update)})
	assert.Equal(t, []Lock{on("a", Shared), on("b", Update)}, held)
	assert.Equal(t, []Lock{on("a", Update), on("c", Shared)}, Missing([]Lock{on("a", Update), on("b", Shared), on("c", Shared)}, held))
}
