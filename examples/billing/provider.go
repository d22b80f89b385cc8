package main

import (
	"encoding/json"
	"net/http"
	"sync"
)

// provider stands for an endpoint of a payment provider: it makes one charge, or sends one receipt,
// for each Idempotency-Key. It remembers them in memory only.
type provider struct {
	mu      sync.Mutex
	byKey   map[string]Charge
	charges []Charge
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch r.Method {
	case http.MethodGet:
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(p.list())
	case http.MethodPost:
		var charge Charge
		key := r.Header.Get("Idempotency-Key")
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 4096)).Decode(&charge); err != nil || key == "" {
			http.Error(w, "a charge needs a JSON body and an Idempotency-Key", http.StatusBadRequest)
		} else if p.makeOnce(key, charge) != charge {
			http.Error(w, "the Idempotency-Key was used for another charge", http.StatusUnprocessableEntity)
		}
	default:
		w.Header().Set("Allow", "GET, POST")
		w.WriteHeader(http.StatusMethodNotAllowed)
	}
}

// makeOnce returns the first charge that came with key.
func (p *provider) makeOnce(key string, charge Charge) Charge {
	p.mu.Lock()
	defer p.mu.Unlock()
	if first, seen := p.byKey[key]; seen {
		return first
	}
	if p.byKey == nil {
		p.byKey = map[string]Charge{}
	}
	p.byKey[key] = charge
	p.charges = append(p.charges, charge)
	return charge
}

func (p *provider) list() []Charge {
	p.mu.Lock()
	defer p.mu.Unlock()
	return append([]Charge{}, p.charges...)
}
