package main

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/gorm-applock/applock/outbox"
)

// sendToProvider is the relay's delivery. It may run twice for one message, as when the provider's
// answer is lost, so the message's ID is the provider's idempotency key.
func sendToProvider(url string) func(context.Context, outbox.Message) error {
	client := &http.Client{
		Timeout: 15 * time.Second, // under a third of the relay's lease
		// A redirect can turn the POST into a GET, whose 200 would pass for a charge.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return func(ctx context.Context, m outbox.Message) error {
		path, known := map[string]string{"charge": "/charges", "receipt": "/receipts"}[m.Topic]
		if !known {
			return fmt.Errorf("unknown topic %q", m.Topic)
		}
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, url+path, bytes.NewReader(m.Payload))
		if err != nil {
			return err
		}
		request.Header.Set("Content-Type", "application/json")
		request.Header.Set("Idempotency-Key", m.ID)
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }()
		if response.StatusCode/100 != 2 {
			return fmt.Errorf("the payment provider answered %s", response.Status)
		}
		return nil
	}
}
