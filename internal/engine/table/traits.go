package table

import "github.com/gorm-applock/applock/internal/engine"

// Traits are those of the server.
func (e *Engine) Traits() engine.Traits {
	traits := e.Engine.Traits()
	traits.LocksAreRows = true
	return traits
}
