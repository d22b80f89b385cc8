package differential

import (
	"reflect"
	"time"

	"github.com/google/uuid"
	mssql "github.com/microsoft/go-mssqldb"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	gormschema "gorm.io/gorm/schema"

	"github.com/gorm-applock/applock"
)

// Go cannot give methods to a type made at run time, so the models are a fixed set.
var models = []model{
	modelOf[Item[int64, none, byKey]](integerKey),
	modelOf[Item[int64, softDelete, byBoth]](integerKey),
	modelOf[Item[int64, softDeleteAndHidden, byFolder]](integerKey),
	modelOf[Item[int64, extra[hiddenFromWrites], byBoth]](integerKey),
	modelOf[Item[int64, extra[alwaysUpserts], byBoth]](integerKey),
	modelOf[Item[int64, computed, byShelf]](integerKey),
	modelOf[hooked[int64, none, byBoth]](integerKey),
	modelOf[Item[string, none, byFolder]](textKey),
	modelOf[Item[string, none, byBoth]](caseBlindKey),
	modelOf[Item[string, softDelete, byBoth]](paddedKey),
	modelOf[Item[string, composite, byBoth]](textKey),
	modelOf[hooked[string, softDelete, byCode]](caseBlindKey),
	modelOf[Item[uuid.UUID, composite, byBoth]](uuidKey),
	modelOf[Item[uuid.UUID, none, byFolder]](nativeUUIDKey),
	modelOf[Item[uuidText, none, byBoth]](uuidTextKey),
	modelOf[Item[mssql.NullUniqueIdentifier, none, byBoth]](guidKey),
	modelOf[Item[[]byte, none, byBoth]](bytesKey),
	modelOf[Item[time.Time, none, byFolder]](timeKey),
}

type model struct {
	reflect.Type
	key       keyKind
	templates []applock.Template
	generic   []form
}

type declarer interface{ AppLocks() []applock.Template }

func modelOf[M declarer](key keyKind) model {
	var m M
	return model{reflect.TypeFor[M](), key, m.AppLocks(), genericForms[M]()}
}

// has reports whether the model's extra fields include this one.
func (m model) has(field string) bool {
	extra, _ := m.FieldByName("Extra")
	_, ok := extra.Type.FieldByName(field)
	return ok
}

// Item has a key of type K, the extra fields of X, and the templates of T. It is exported
// because GORM ignores an embedded struct that is not.
type Item[K, X any, T declarer] struct {
	ID       K `gorm:"primaryKey"`
	Extra    X `gorm:"embedded"`
	FolderID *int64
	Code     string // unique
	N        int64
	Folder   *folder      `gorm:"foreignKey:FolderID;references:Number" json:",omitempty"`
	Parts    []part[K, T] `gorm:"foreignKey:ItemID;references:ID" json:",omitempty"`
}

func (Item[K, X, T]) TableName() string { return "items" }

func (Item[K, X, T]) AppLocks() []applock.Template { return (*new(T)).AppLocks() }

type folder struct {
	Number int64 `gorm:"primaryKey;autoIncrement:false"`
	Size   int64
}

func (folder) AppLocks() []applock.Template { return []applock.Template{{Name: "folder:{Number}"}} }

type part[K any, T declarer] struct {
	Label  string `gorm:"primaryKey"`
	ItemID *K
}

func (part[K, T]) TableName() string { return "parts" }

func (part[K, T]) AppLocks() []applock.Template {
	if (*new(T)).AppLocks()[0].Name == "item:{ID}" {
		return []applock.Template{{Name: "item:{ItemID}"}}
	}
	return []applock.Template{{Name: "part:{Label}"}}
}

type (
	byKey    struct{}
	byFolder struct{}
	byBoth   struct{}
	byCode   struct{}
	byShelf  struct{}
)

func (byKey) AppLocks() []applock.Template { return []applock.Template{{Name: "item:{ID}"}} }

func (byFolder) AppLocks() []applock.Template { return []applock.Template{{Name: "folder:{FolderID}"}} }

func (byBoth) AppLocks() []applock.Template {
	return []applock.Template{{Name: "item:{ID}"}, {Name: "folder:{FolderID}", Mode: applock.Shared}}
}

func (byCode) AppLocks() []applock.Template {
	return []applock.Template{{Name: "folder:{FolderID}:code:{Code}"}}
}

func (byShelf) AppLocks() []applock.Template { return []applock.Template{{Name: "shelf:{Shelf}"}} }

type (
	none      struct{}
	composite struct {
		Region string `gorm:"primaryKey"`
	}
	softDelete struct {
		UpdatedAt time.Time
		DeletedAt gorm.DeletedAt
	}
	softDeleteAndHidden struct {
		DeletedAt gorm.DeletedAt
		Flag      hiddenFromQueries
	}
	computed struct {
		Shelf int64 `gorm:"default:(1+1)"`
	}
	extra[F any] struct{ Flag F }
)

// These field types add clauses to their model's statements.
type (
	hiddenFromQueries int64
	hiddenFromWrites  int64
	alwaysUpserts     int64
)

func where(sql string) clause.Where {
	return clause.Where{Exprs: []clause.Expression{clause.Expr{SQL: sql}}}
}

func (hiddenFromQueries) QueryClauses(*gormschema.Field) []clause.Interface {
	return []clause.Interface{where("flag = 0")}
}

func (hiddenFromWrites) UpdateClauses(*gormschema.Field) []clause.Interface {
	return []clause.Interface{where("flag = 0")}
}

func (hiddenFromWrites) DeleteClauses(*gormschema.Field) []clause.Interface {
	return []clause.Interface{where("flag = 1")}
}

func (alwaysUpserts) CreateClauses(*gormschema.Field) []clause.Interface {
	return []clause.Interface{clause.OnConflict{Columns: columns("id"), DoUpdates: clause.AssignmentColumns([]string{"n", "folder_id"})}}
}
