package differential

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/internal/testdb"
)

// generator makes one statement as it runs it. Both twins start from the same seed, so they
// get the same statement, each with records of its own.
type generator struct {
	*rand.Rand
	*twin
	outcome
	seed  uint64
	hook  hookAction
	codes int
	// shelf is the same for all records, so that a refusal comes with the first batch.
	shelf int64
	// given is what the statement was given to fill in, and unordered the same for RETURNING.
	given, unordered []any
}

type generatorKey struct{}

func newGenerator(w *twin, seed uint64) *generator {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 1)), twin: w, seed: seed}
	g.granted, g.hook, g.shelf = map[applock.Claim]bool{}, hookAction(g.IntN(int(hookActions))), g.Int64N(4)
	return g
}

func generatorOf(db *gorm.DB) *generator {
	return db.Statement.Context.Value(generatorKey{}).(*generator)
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// form is one way to write. It runs on the engines in only, or on all.
type form struct {
	name string
	run  func(g *generator, db *gorm.DB) *gorm.DB
	only []testdb.Engine
}

func on(engines ...testdb.Engine) []testdb.Engine { return engines }

// statement runs one form, and records its results.
func (g *generator) statement(db *gorm.DB) error {
	forms := slices.DeleteFunc(slices.Concat(createForms, updateForms, deleteForms, associationForms, g.schema.generic),
		func(f form) bool { return f.only != nil && !slices.Contains(f.only, g.schema.engine) })
	f := pick(g.Rand, forms...)
	if often := g.schema.neighbour.often; often != nil && g.IntN(5) == 0 {
		f = *often
	}
	g.form += f.name
	g.given, g.unordered, g.mayRefuse = nil, nil, false
	result := f.run(g, db)
	g.affected = append(g.affected, result.RowsAffected)
	g.returned = append(g.returned, show(g.given))
	for _, slice := range g.unordered {
		var texts []string
		for _, record := range reflect.ValueOf(slice).Elem().Seq2() {
			texts = append(texts, show(record.Interface()))
		}
		slices.Sort(texts)
		g.returned = append(g.returned, texts...)
	}
	return result.Error
}

// resultOf is the result of a call that returns no *gorm.DB.
func resultOf(affected int, err error) *gorm.DB {
	return &gorm.DB{RowsAffected: int64(affected), Error: err}
}

// key is mostly that of a stored row. Otherwise it may be new, or a stored one in another spelling.
func (g *generator) key() key {
	k := pick(g.Rand, g.keys...)
	if g.IntN(4) == 0 {
		k.id = pick(g.Rand, g.schema.key.values...)
	}
	return k
}

// newKeys returns up to two keys that no row has. A nil id is left to the database.
func (g *generator) newKeys() (keys []key) {
	generate := g.schema.key.generated && g.IntN(2) == 0
	for _, id := range g.schema.key.values[len(g.schema.key.values)-2:] {
		if generate {
			id = nil
		}
		keys = append(keys, key{id, g.keys[0].region})
	}
	return keys
}

func (g *generator) newKey() key { return pick(g.Rand, g.newKeys()...) }

func (g *generator) anyKey() key { return pick(g.Rand, g.key(), g.key(), g.newKey()) }

func (g *generator) newCode() string {
	g.codes++
	return fmt.Sprint("new", g.codes)
}

func (g *generator) storedCode() string { return fmt.Sprint("c", g.IntN(len(g.keys))) }

func (g *generator) folderID() int64 { return 1 + g.Int64N(4) }

// number differs from every stored n.
func (g *generator) number() int64 { return 50 + g.Int64N(10) }

// zero returns a pointer to an empty record.
func (g *generator) zero() any { return g.keyed(key{}) }

// keyed returns a pointer to a record that has only its key.
func (g *generator) keyed(k key) any {
	record := reflect.New(g.schema.Type).Interface()
	if k.id != nil {
		set(record, "ID", k.id)
	}
	if k.region != "" {
		set(record, "Region", k.region)
	}
	g.given = append(g.given, record)
	return record
}

// record returns a pointer to a full record, whose values need not be the stored ones.
func (g *generator) record(k key) any {
	record := g.keyed(k)
	set(record, "Code", g.newCode())
	set(record, "N", g.number())
	if id := g.folderID(); g.IntN(6) > 0 {
		set(record, "FolderID", &id)
	}
	if g.schema.has("Shelf") {
		set(record, "Shelf", g.shelf)
		g.mayRefuse = g.mayRefuse || g.shelf == 0 // a computed default
	}
	return record
}

// slice returns a pointer to a slice of copies of the records.
func (g *generator) slice(records ...any) any {
	slice := reflect.New(reflect.SliceOf(g.schema.Type))
	for _, record := range records {
		slice.Elem().Set(reflect.Append(slice.Elem(), reflect.ValueOf(record).Elem()))
	}
	g.given = append(g.given, slice.Interface())
	return slice.Interface()
}

func (g *generator) records(keys ...key) any { return g.slice(each(g.record, keys...)...) }

// returnedRows returns a pointer to an empty slice for RETURNING, whose order is not defined.
func (g *generator) returnedRows() any {
	slice := reflect.New(reflect.SliceOf(g.schema.Type)).Interface()
	g.unordered = append(g.unordered, slice)
	return slice
}

// values returns a new row as a map.
func (g *generator) values(k key) map[string]any {
	values := map[string]any{"code": g.newCode(), pick(g.Rand, "folder_id", "FolderID"): g.folderID(), "n": g.number()}
	if k.id != nil {
		values["id"] = k.id
	}
	if k.region != "" {
		values["region"] = k.region
	}
	g.mayRefuse = g.schema.has("Shelf") // a computed default
	return values
}

// assignment returns a column and a new value for it.
func (g *generator) assignment() (column string, value any) {
	switch g.IntN(8) {
	case 0, 1:
		return pick(g.Rand, "folder_id", "FolderID"), pick[any](g.Rand, g.folderID(), int(g.folderID()), nil)
	case 2:
		return "n", gorm.Expr("n + ?", 50)
	case 3:
		return "n", 1 // some rows have it, and MySQL does not count those
	default:
		return "n", g.number()
	}
}

func (g *generator) assignments() map[string]any {
	column, value := g.assignment()
	return map[string]any{column: value}
}

func set(record any, name string, value any) any {
	field(reflect.ValueOf(record).Elem(), name).Set(reflect.ValueOf(value))
	return record
}

func columns(names ...string) (columns []clause.Column) {
	for _, name := range names {
		columns = append(columns, clause.Column{Name: name})
	}
	return columns
}
