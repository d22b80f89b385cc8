package applock

import (
	"fmt"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/engine/dialect"
	"github.com/gorm-applock/applock/internal/gormx"
	"github.com/gorm-applock/applock/internal/session"
	"github.com/gorm-applock/applock/internal/txn"
	"github.com/gorm-applock/applock/internal/write"
)

const pluginName = "applock"

// Plugin is the GORM plugin. Make one with [New], and register it with db.Use.
type Plugin struct {
	locker   write.Locker
	sessions session.Locker
	invalid  error
}

// New returns the plugin, for db.Use. The options are defaults, which a call can override. A
// [Mode], [Also] or [Slots] cannot be a default; db.Use then returns [ErrInvalid].
//
// Register it after other plugins, but before dbresolver. A lock is then taken on the source that
// the write goes to. [WithAppLock] uses the default source, or the one that dbresolver.Use or
// db.Model selects. Locks in different databases do not exclude each other.
//
// On MySQL the plugin wraps GORM's ConnPool, unless the pool comes from [Connector]. db.DB() still
// works, but ConnPool is no *sql.DB, nor a *sql.Tx in a transaction that you begin.
//
// A panic in a hook frees a write's locks at once. A panic in another plugin's callback frees them
// at the next garbage collection.
func New(opts ...Option) *Plugin {
	p := &Plugin{}
	defaults := config{Options: defaultOptions, plugin: p}
	p.invalid = defaults.apply(opts)
	p.locker.Defaults, p.locker.Models.Declared = defaults.Options, declaredTemplates
	if p.invalid == nil && (defaults.hasMode || len(defaults.also) > 0) {
		p.invalid = fmt.Errorf("%w: a Mode or Also belongs on a call, not on New", ErrInvalid)
	}
	if table := p.locker.Pools.Table; p.invalid == nil && table.KeepServerLocks && table.Name == "" {
		p.invalid = fmt.Errorf("%w: KeepServerLocks needs LockTable", ErrInvalid)
	}
	return p
}

// Name returns "applock". It implements gorm.Plugin.
func (*Plugin) Name() string { return pluginName }

// Initialize registers the plugin's callbacks on db. It implements gorm.Plugin, and db.Use calls
// it.
func (p *Plugin) Initialize(db *gorm.DB) error {
	if p.invalid != nil {
		return p.invalid
	}
	e, err := dialect.WithTable(db, nil, p.locker.Pools.Table)
	if err != nil {
		return err
	}
	w, err := txn.Watch(db, e, p.locker.Defaults.JoinContext)
	if err != nil {
		return err
	}
	return p.registerCallbacks(db, w)
}

// pluginOf returns db's plugin, or why db cannot lock.
func pluginOf(db *gorm.DB) (*Plugin, error) {
	if err := gormx.CheckOpen(db); err != nil {
		return nil, err
	}
	if p, ok := db.Plugins[pluginName].(*Plugin); ok {
		return p, db.Error
	}
	if _, err := dialect.New(db); err != nil {
		return nil, err
	}
	return nil, ErrNotInstalled
}
