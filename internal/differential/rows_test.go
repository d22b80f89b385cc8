package differential

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock/internal/testdb"
)

// key is an item's primary key. The region is empty unless the key is composite.
type key struct {
	id     any
	region string
}

// chooseKeys keeps those keys that the column can tell apart. It leaves the last two values for new rows.
func (w *twin) chooseKeys() {
	values, regions := w.schema.key.values, []string{""}
	if w.schema.has("Region") {
		values, regions = slices.Delete(slices.Clone(values), 4, len(values)-2), []string{"eu", "us"}
	}
	for _, id := range values[:len(values)-2] {
		for _, region := range regions {
			if w.insertItems([]any{id, region, nil, fmt.Sprint("c", len(w.keys)), 0, 0, 1, nil}) == nil {
				w.keys = append(w.keys, key{id, region})
			}
		}
	}
}

func (w *twin) insertItems(items ...[]any) error {
	const columns = "(id, region, folder_id, code, n, flag, shelf, deleted_at)"
	sql := "INSERT INTO items " + columns + " VALUES " + strings.Repeat(", (?, ?, ?, ?, ?, ?, ?, ?)", len(items))[1:]
	if w.schema.key.generated && w.schema.engine == testdb.SQLServer {
		sql = "SET IDENTITY_INSERT items ON; " + sql + "; SET IDENTITY_INSERT items OFF"
	}
	// The space keeps GORM from spreading a []byte that follows a parenthesis.
	return w.admin.Exec(strings.ReplaceAll(sql, "(?", "( ?"), slices.Concat(items...)...).Error
}

// fill replaces the rows of all tables.
func (w *twin) fill(t *testing.T, r *rand.Rand) {
	for _, sql := range []string{"DELETE FROM items", "DELETE FROM parts", "DELETE FROM folders", "INSERT INTO folders VALUES (1, 10), (2, 20), (3, 30)"} {
		require.NoError(t, w.admin.Exec(sql).Error)
	}
	var items [][]any
	for i, k := range w.keys {
		items = append(items, []any{k.id, k.region, pick[any](r, 1, 1, 1, 2, 2, 3, nil), fmt.Sprint("c", i), r.IntN(5),
			pick(r, 0, 0, 1), 1 + r.IntN(3), pick[any](r, nil, nil, nil, nil, now.AddDate(-1, 0, 0))})
	}
	require.NoError(t, w.insertItems(items...))
	require.NoError(t, w.admin.Exec("INSERT INTO parts VALUES ('p0', ?), ('p1', ?), ('p2', ?), ('p3', NULL)", w.keys[0].id, w.keys[0].id, pick(r, w.keys...).id).Error)
}

// row is a stored record.
type row struct {
	text   string
	record reflect.Value
}

type rows []row

// read returns the rows of all tables. Its raw SQL is not changed by field clauses or other plugins.
func (w *twin) read(t *testing.T, db *gorm.DB) (all rows) {
	parts, _ := w.schema.FieldByName("Parts")
	for table, of := range map[string]reflect.Type{"items": w.schema.Type, "parts": parts.Type.Elem(), "folders": reflect.TypeFor[folder]()} {
		records := reflect.New(reflect.SliceOf(of))
		require.NoError(t, db.Raw("SELECT * FROM "+table).Scan(records.Interface()).Error)
		for _, record := range records.Elem().Seq2() {
			all = append(all, row{table + " " + show(record.Interface()), record})
		}
	}
	slices.SortFunc(all, func(a, b row) int { return strings.Compare(a.text, b.text) })
	return all
}

func (rs rows) texts() (texts []string) {
	for _, r := range rs {
		texts = append(texts, r.text)
	}
	return texts
}

func (rs rows) without(others rows) rows {
	texts := others.texts()
	return slices.DeleteFunc(slices.Clone(rs), func(r row) bool { return slices.Contains(texts, r.text) })
}

// changes returns the old and the new form of each row that differs.
func (rs rows) changes(after rows) rows { return append(rs.without(after), after.without(rs)...) }

func show(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}
