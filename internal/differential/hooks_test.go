package differential

import (
	"errors"

	"gorm.io/gorm"
)

// hookAction is what the hooks do during one statement, besides recording their calls.
type hookAction int

const (
	hookIdles hookAction = iota
	hookMovesRow
	hookAddsCondition
	hookWritesFolder
	hookFailsBefore
	hookFailsAfter
	hookActions
)

var errHook = errors.New("the hook failed")

type hooked[K, X any, T declarer] struct{ Item[K, X, T] }

func (h *hooked[K, X, T]) BeforeCreate(tx *gorm.DB) error {
	if generatorOf(tx).hook == hookMovesRow {
		moved := int64(9)
		h.FolderID = &moved
	}
	return before(tx, "BeforeCreate")
}

func (*hooked[K, X, T]) BeforeUpdate(tx *gorm.DB) error {
	if generatorOf(tx).hook == hookMovesRow {
		moved := int64(8)
		tx.Statement.SetColumn("FolderID", &moved)
	}
	return before(tx, "BeforeUpdate")
}

func (*hooked[K, X, T]) BeforeDelete(tx *gorm.DB) error { return before(tx, "BeforeDelete") }
func (*hooked[K, X, T]) AfterCreate(tx *gorm.DB) error  { return after(tx, "AfterCreate") }
func (*hooked[K, X, T]) AfterUpdate(tx *gorm.DB) error  { return after(tx, "AfterUpdate") }
func (*hooked[K, X, T]) AfterDelete(tx *gorm.DB) error  { return after(tx, "AfterDelete") }

func before(tx *gorm.DB, hook string) error {
	g := generatorOf(tx)
	g.calls = append(g.calls, hook)
	switch {
	case g.hook == hookAddsCondition && hook != "BeforeCreate":
		tx.Statement.AddClause(where("n <> 1"))
	case g.hook == hookWritesFolder:
		return tx.Model(&folder{Number: 3}).Update("size", gorm.Expr("size + 1")).Error
	case g.hook == hookFailsBefore:
		return errHook
	}
	return nil
}

func after(tx *gorm.DB, hook string) error {
	g := generatorOf(tx)
	g.calls = append(g.calls, hook)
	if g.hook == hookFailsAfter {
		return errHook
	}
	return nil
}
