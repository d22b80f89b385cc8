package world

import (
	"context"

	"gorm.io/gorm"
)

type hookKey struct{}

// WithHook has the models' hooks call hook, with their own name.
func WithHook(ctx context.Context, hook func(name string, tx *gorm.DB) error) context.Context {
	return context.WithValue(ctx, hookKey{}, hook)
}

func callHook(name string, tx *gorm.DB) error {
	if hook, ok := tx.Statement.Context.Value(hookKey{}).(func(string, *gorm.DB) error); ok {
		return hook(name, tx)
	}
	return nil
}

// Note has hooks and no model locks.
type Note struct {
	ID   int `gorm:"primaryKey;autoIncrement:false"`
	Text string
}

// BeforeSave calls the hook of WithHook.
func (*Note) BeforeSave(tx *gorm.DB) error { return callHook("before", tx) }

// AfterSave calls the hook of WithHook.
func (*Note) AfterSave(tx *gorm.DB) error { return callHook("after", tx) }

// BeforeDelete calls the hook of WithHook.
func (*Note) BeforeDelete(tx *gorm.DB) error { return callHook("before", tx) }

// AfterDelete calls the hook of WithHook.
func (*Note) AfterDelete(tx *gorm.DB) error { return callHook("after", tx) }
