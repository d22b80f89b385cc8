package outer

import (
	"context"

	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/outbox"
)

type Invoice struct{ ID int }

func save(db *gorm.DB) error { return db.Save(&Invoice{}).Error }

func dialect(db *gorm.DB) string { return db.Name() }

func mistakes(ctx context.Context, db *gorm.DB) error {
	open := db.Where("open")
	return applock.WithAppLock(db.WithContext(ctx), "a", func(tx *gorm.DB) error {
		db.Create(&Invoice{})                                 // want `db is outside the transaction`
		db.WithContext(ctx).Where("id = 1").First(&Invoice{}) // want `db is outside`
		gorm.G[Invoice](db).Find(ctx)                         // want `db is outside`
		outbox.Add(db, outbox.Message{})                      // want `db is outside`
		applock.WithAppLock(db, "b", save)                    // want `db is outside`
		open.Find(&[]Invoice{})                               // want `open is outside`
		db.Begin()                                            // want `db is outside`
		for tx := range 1 {
			db.Delete(&Invoice{}, tx) // want `db is outside`
		}
		return save(db) // want `db is outside`
	})
}

type service struct {
	db      *applock.DB
	archive *gorm.DB
}

func (s service) methods(other service) error {
	fn := func(tx *gorm.DB) error {
		s.archive.Create(&Invoice{})
		other.db.Create(&Invoice{})
		s.db.Acquire([]string{"b"})        // want `s.db is outside`
		return s.db.Save(&Invoice{}).Error // want `s.db is outside`
	}
	return s.db.WithRecordLock(&Invoice{}, fn)
}

func unnamed(db *gorm.DB) error {
	locks := applock.Wrap(db)
	return locks.WithAppLocks([]string{"a"}, func(*gorm.DB) error {
		return db.Exec("SELECT 1").Error // want `db is outside`
	})
}

func correct(db *gorm.DB) {
	applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
		tx.Where("id IN (?)", db.Model(&Invoice{}).Select("id")).Or(db.Where("id = 1")).Find(&[]Invoice{})
		applock.Inspect(db, "a")
		dialect(db)
		go save(db)
		db := tx
		return save(db)
	})
	applock.WithAppLock(db, "a", func(db *gorm.DB) error { return save(db) })
	applock.WithSessionLock(db, "a", func(context.Context) error { return save(db) })
	db.Transaction(func(tx *gorm.DB) error {
		return applock.WithAppLock(tx, "a", func(*gorm.DB) error { return save(tx) })
	})
	db.Transaction(func(outer *gorm.DB) error {
		return applock.WithAppLock(outer, "a", func(*gorm.DB) error { return save(outer) })
	})
	begun := db.Begin()
	applock.WithAppLock(begun, "a", func(*gorm.DB) error { return save(begun) })
}

func swapped(s struct{ db *gorm.DB }) error {
	return applock.WithAppLock(s.db, "a", func(tx *gorm.DB) error {
		s.db = tx
		return save(s.db)
	})
}

func deliberate(db *gorm.DB) error {
	return applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
		//applock:ignore the attempt is recorded even after a rollback
		if err := save(db); err != nil {
			return save(db)
		}
		save(db)        // applock:ignore likewise
		return save(db) // want `db is outside`
	})
}

func copies(ctx context.Context, db *gorm.DB) error {
	var declared = db.WithContext(ctx)
	return applock.WithAppLock(db, "a", func(tx *gorm.DB) error {
		inner := db.WithContext(ctx)
		inner.Create(&Invoice{})               // want `inner is outside`
		return declared.Save(&Invoice{}).Error // want `declared is outside`
	})
}
