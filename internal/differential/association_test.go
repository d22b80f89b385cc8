package differential

import (
	"reflect"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// parts returns a slice of a stored part and a new one.
func (g *generator) parts() any {
	f, _ := g.schema.FieldByName("Parts")
	parts := reflect.MakeSlice(f.Type, 2, 2)
	field(parts.Index(0), "Label").SetString(pick(g.Rand, "p0", "p2", "p3"))
	field(parts.Index(1), "Label").SetString(g.newCode())
	return parts.Interface()
}

// family returns a record with its parts and its folder.
func (g *generator) family(k key) any {
	return set(set(g.record(k), "Parts", g.parts()), "Folder", &folder{Number: g.folderID(), Size: 7})
}

// association starts from a stored item.
func (g *generator) association(db *gorm.DB, name string) *gorm.Association {
	return db.Model(g.keyed(pick(g.Rand, g.keys[0], g.key()))).Association(name)
}

var associationForms = []form{
	{name: "Create with associations", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Create(g.family(g.newKey()))
	}},
	{name: "Save with associations", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Session(&gorm.Session{FullSaveAssociations: g.IntN(2) == 0}).Save(g.family(g.key()))
	}},
	{name: "Delete with associations", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return db.Select(clause.Associations).Delete(g.keyed(pick(g.Rand, g.keys[0], g.key())))
	}},
	{name: "Append parts", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return resultOf(0, g.association(db, "Parts").Append(g.parts()))
	}},
	{name: "Replace parts", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return resultOf(0, g.association(db, "Parts").Replace(g.parts()))
	}},
	{name: "Delete parts", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return resultOf(0, g.association(db, "Parts").Unscoped().Delete(g.parts()))
	}},
	{name: "Clear parts", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return resultOf(0, g.association(db, "Parts").Clear())
	}},
	{name: "Replace the folder", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return resultOf(0, g.association(db, "Folder").Replace(&folder{Number: g.folderID()}))
	}},
	{name: "Clear the folder", run: func(g *generator, db *gorm.DB) *gorm.DB {
		return resultOf(0, g.association(db, "Folder").Clear())
	}},
}
