package outbox

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"time"
)

// maxHeaders is the most bytes that the names and values of a context's headers have together.
const maxHeaders = 16 << 10

type (
	headersKey  struct{}
	deliveryKey struct{}
)

// WithHeaders returns a context that has headers, beside those of ctx with other names. [Add]
// stores the headers of its transaction's context with each message, and the handler gets them
// from [DeliveryOf].
//
// Names and values must be valid UTF-8 without NUL, and have at most 16 KiB together. If not, Add
// returns [applock.ErrInvalid]. On a table that lacks the column headers, Add fails until
// [Migrate] has added it.
func WithHeaders(ctx context.Context, headers map[string]string) context.Context {
	return context.WithValue(ctx, headersKey{}, merge(headersOf(ctx), headers))
}

func headersOf(ctx context.Context) map[string]string {
	headers, _ := ctx.Value(headersKey{}).(map[string]string)
	return headers
}

// merge returns a new map, in which over wins.
func merge(under, over map[string]string) map[string]string {
	merged := make(map[string]string, len(under)+len(over))
	maps.Copy(merged, under)
	maps.Copy(merged, over)
	return merged
}

func checkHeaders(headers map[string]string) error {
	size := 0
	for name, value := range headers {
		size += len(name) + len(value)
		if err := cmp.Or(checkText("name", name, maxHeaders), checkText("value", value, maxHeaders)); err != nil {
			return fmt.Errorf("header %.80q: %w", name, err)
		}
	}
	if size > maxHeaders {
		return fmt.Errorf("headers have %d bytes, and the limit is %d", size, maxHeaders)
	}
	return nil
}

// encodeHeaders returns a JSON object, or nil if there are no headers.
func encodeHeaders(headers map[string]string) []byte {
	if len(headers) == 0 {
		return nil
	}
	encoded, _ := json.Marshal(headers) // it cannot fail on strings
	return encoded
}

// Delivery is what a relay knows about the message that it is delivering.
type Delivery struct {
	// Headers are those of [WithHeaders], or nil.
	Headers map[string]string
	// Attempt is 1 plus the failures that count towards [MaxAttempts]. A message can also arrive
	// again with the same number, after its relay has stopped or died.
	Attempt int
	// Added is when the message was added or, with [AddAfter], when its delay ended, by the
	// database's clock.
	Added time.Time

	_ struct{}
}

// DeliveryOf returns the delivery that a handler's context belongs to. For any other context it
// returns the zero Delivery.
func DeliveryOf(ctx context.Context) Delivery {
	if d, ok := ctx.Value(deliveryKey{}).(*Delivery); ok {
		return *d
	}
	return Delivery{}
}

// withDelivery returns the context for m's handler.
func (m leased) withDelivery(ctx context.Context) (context.Context, error) {
	d := &Delivery{Attempt: m.attempts + 1, Added: time.UnixMilli(m.added)}
	if len(m.headers) > 0 {
		if err := json.Unmarshal(m.headers, &d.Headers); err != nil {
			return ctx, fmt.Errorf("its column headers is not a JSON object of strings: %w", err)
		}
	}
	return context.WithValue(ctx, deliveryKey{}, d), nil
}
