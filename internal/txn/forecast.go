package txn

import (
	"fmt"
	"sync"

	"github.com/gorm-applock/applock/internal/acquire"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/lock"
)

// forecast is what a transaction would hold if its models did not only report.
type forecast struct {
	mu    sync.Mutex
	names map[lock.Key]reported
	// highest is the last of names in the order of locks.
	highest lock.Key
	// wrote is the first statement that locked rows which no name guards.
	wrote gormx.Stack
}

type reported struct {
	mode lock.Mode
	by   gormx.Stack
}

// NoteUnguardedRows notes that the running statement has locked rows which no exclusive name guards.
func (t *Transaction) NoteUnguardedRows() {
	f := &t.forecast
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.wrote == nil {
		f.wrote = gormx.CurrentStack()
	}
}

// Foretell notes the sorted locks that the running statement would take. It returns how many names the
// transaction would then hold, and why taking them could deadlock, if it could.
func (t *Transaction) Foretell(locks []lock.Lock) (total int, orderErr error) {
	f := &t.forecast
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.names == nil {
		f.names = map[lock.Key]reported{}
	}
	here := gormx.CurrentStack()
	for _, l := range locks {
		known, isReported := f.names[l.Key]
		granted, isHeld := t.Grant(l.Key)
		if (isReported && known.mode.Covers(l.Mode)) || (isHeld && granted.Mode.Covers(l.Mode)) {
			continue
		}
		if orderErr == nil {
			orderErr = t.riskOf(l, here)
		}
		if isReported {
			l.Mode = l.Mode.Combine(known.mode)
		}
		f.names[l.Key] = reported{l.Mode, here}
		if l.Compare(f.highest) > 0 {
			f.highest = l.Key
		}
	}
	total = len(f.names)
	for _, key := range t.Keys() {
		if _, counted := f.names[key]; !counted {
			total++
		}
	}
	return total, orderErr
}

// riskOf returns why a wait for l, which the transaction lacks, could deadlock. The caller holds the forecast's mutex.
func (t *Transaction) riskOf(l lock.Lock, here gormx.Stack) error {
	if err := t.forecast.riskOf(l, here); err != nil {
		return err
	} else if _, _, err := t.Compare([]lock.Lock{l}); err != nil {
		return &lock.ForecastError{Risk: fmt.Sprintf("lock %.200q out of order with the locks taken", l.Name), Place: here.Place(), Earlier: t.Place()}
	} else if wrote := t.forecast.wrote; wrote != nil {
		return &lock.ForecastError{Risk: fmt.Sprintf("wait for %.200q while it has the rows that it locked", l.Name), Place: here.Place(), Earlier: wrote.Place()}
	}
	return nil
}

// riskOf compares l with the reported names alone.
func (f *forecast) riskOf(l lock.Lock, here gormx.Stack) error {
	known, isReported := f.names[l.Key]
	switch {
	case isReported && !known.mode.Covers(l.Mode):
		return &lock.ForecastError{Risk: fmt.Sprintf("upgrade %.200q to %s from the %s taken", l.Name, l.Mode, known.mode), Place: here.Place(), Earlier: known.by.Place()}
	case !isReported && l.Compare(f.highest) < 0:
		return &lock.ForecastError{Risk: fmt.Sprintf("lock %.200q after %.200q, taken", l.Name, f.highest.Name), Place: here.Place(), Earlier: f.names[f.highest].by.Place()}
	default:
		return nil
	}
}

// foretellOwn tells the observers if a real request would be out of order after the reported names.
func (t *Transaction) foretellOwn(a *acquire.Attempt) {
	if err := t.riskOfOwn(a); err != nil {
		a.Emit(acquire.Event{Kind: acquire.EventOrder, Err: err})
	}
}

func (t *Transaction) riskOfOwn(a *acquire.Attempt) error {
	f := &t.forecast
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.names) == 0 || a.Picks() || (a.Try && a.Timeout == 0) {
		return nil
	}
	here := gormx.CurrentStack()
	for _, l := range a.Locks {
		if err := f.riskOf(l, here); err != nil && !t.Holds(l.Key) && !l.IsCompanion() {
			return err
		}
	}
	return nil
}
