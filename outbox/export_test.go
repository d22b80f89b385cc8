package outbox

import (
	"context"

	"gorm.io/gorm"
)

// Poller returns one step of a relay that has no workers, for a benchmark to time.
func Poller(db *gorm.DB) (func(context.Context) error, error) {
	s, err := DefaultTable.onSource(db)
	d := newDispatcher(&Relay{config: defaultConfig}, s)
	return func(ctx context.Context) error {
		d.lapWanted = true
		_, err := d.step(ctx)
		return err
	}, err
}
