package outbox

import (
	"context"

	"gorm.io/gorm"
)

// Hooks are for tracing and metrics; package otelapplock has them for OpenTelemetry. Register one
// Hooks with db.Use, before you start a relay. Each function is optional, and must be quick and
// safe for concurrent use. In a relay, a panic in one has the effect of a panic in [OnError].
type Hooks struct {
	// Add is called before [Add] or [AddAfter] stores msgs. The headers that it returns are stored
	// too, except where the context has the same name. done, unless nil, gets the call's result.
	Add func(ctx context.Context, table Table, msgs []Message) (headers map[string]string, done func(error))
	// Deliver is called before each attempt, with a context that has the [Delivery]. It returns that
	// context, or one derived from it, for the handler. done, unless nil, gets the attempt's result.
	Deliver func(ctx context.Context, table Table, m Message) (_ context.Context, done func(error))
	// Dead is called when a relay has made a message a dead letter.
	Dead func(ctx context.Context, table Table, id string)

	_ struct{}
}

// Name implements gorm.Plugin.
func (Hooks) Name() string { return "applock:outbox" }

// Initialize implements gorm.Plugin.
func (Hooks) Initialize(*gorm.DB) error { return nil }

// get serves both a Hooks and a *Hooks that was registered.
func (h Hooks) get() Hooks { return h }

func hooksOf(db *gorm.DB) Hooks {
	if registered, ok := db.Plugins[Hooks{}.Name()].(interface{ get() Hooks }); ok {
		return registered.get()
	}
	return Hooks{}
}
