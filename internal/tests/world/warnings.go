package world

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/gorm-applock/applock"
)

// Log is a logger that keeps its warnings and errors.
type Log struct {
	logger.Interface
	mu    sync.Mutex
	lines []string
}

// Logged opens a pool that logs to the result.
func (w *World) Logged(opts ...applock.Option) (*gorm.DB, *Log) {
	log := &Log{Interface: logger.Discard}
	return w.Configured(&gorm.Config{Logger: log}, opts...), log
}

// Warn implements logger.Interface.
func (l *Log) Warn(_ context.Context, format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, fmt.Sprintf(format, args...))
}

// Error implements logger.Interface.
func (l *Log) Error(ctx context.Context, format string, args ...any) { l.Warn(ctx, format, args...) }

// Lines returns those that contain text.
func (l *Log) Lines(text string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.lines), func(line string) bool { return !strings.Contains(line, text) })
}
