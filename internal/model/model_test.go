package model

import (
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/gorm/schema"

	"github.com/gorm-applock/applock/internal/lock"
)

// FuzzTemplate holds a template to the name that its segments give, or to a clear refusal.
func FuzzTemplate(f *testing.F) {
	type record struct {
		ID   int64 `gorm:"autoIncrement:false;primaryKey"`
		Code string
	}
	s, err := schema.Parse(&record{}, &sync.Map{}, schema.NamingStrategy{})
	require.NoError(f, err)
	for _, template := range []string{"invoice:{ID}", "{code}::100%:{ID}", "a{ID}", "{", "{}", "{{ID}}", "e\u0301"} {
		f.Add(template, int64(481), "a:b")
	}
	f.Fuzz(func(t *testing.T, template string, id int64, code string) {
		id |= 1 // a zero key is yet to be generated
		fields := map[string]any{"{ID}": id, "{id}": id, "{Code}": code, "{code}": code}
		valid := lock.CheckName(template) == nil
		var want []string
		for segment := range strings.SplitSeq(template, ":") {
			value, isField := fields[segment]
			if !isField {
				value, valid = segment, valid && !strings.ContainsAny(segment, "{}")
			}
			spelled, err := lock.Segment(value)
			require.NoError(t, err)
			want = append(want, spelled)
		}

		m, err := Parse(s, []Template{{Name: template}})
		if !valid {
			assert.ErrorIs(t, err, lock.ErrInvalid)
			return
		}
		require.NoError(t, err)
		rows, err := m.RowsOf(t.Context(), &record{id, code})
		require.NoError(t, err)
		assert.Equal(t, []lock.Lock{{Key: lock.Key{Name: strings.Join(want, ":")}}}, m.Locks(rows))
	})
}

type line struct {
	ID        int `gorm:"primaryKey;autoIncrement:false"`
	InvoiceID *int
	Code      string
	Price     float64
	Due       time.Time
	Tags      []string `gorm:"serializer:json"`
	Touched   int64    `gorm:"autoUpdateTime"`
	Note      string   `gorm:"-"`
}

func ptr[T any](value T) *T { return &value }

func names(locks []lock.Lock) string {
	var all []string
	for _, l := range locks {
		all = append(all, l.Name)
	}
	return strings.Join(all, " ")
}

func parse(t *testing.T, record any, templates ...Template) (*Model, error) {
	s, err := schema.Parse(record, &sync.Map{}, schema.NamingStrategy{})
	require.NoError(t, err)
	return Parse(s, templates)
}

func TestBadTemplateIsRefusedWithTheReason(t *testing.T) {
	for template, reason := range map[string]string{
		"":            "empty",
		"line-{ID}":   "stray brace",
		"a:{Missing}": "not one of its columns",
		"a:{Note}":    "not one of its columns",
		"a:{Price}":   "unsupported type float64",
		"a:{Due}":     "unsupported type time.Time",
		"a:{Tags}":    "unsupported type []string",
		"a:{Touched}": "set by GORM or the database",
	} {
		_, err := parse(t, &line{}, Template{Name: template})
		assert.ErrorIs(t, err, lock.ErrInvalid, template)
		assert.ErrorContains(t, err, reason, template)
	}
	_, err := parse(t, &line{}, Template{Name: "a", Mode: lock.Requestable})
	assert.ErrorContains(t, err, "cannot be requested")
}

func TestNamesOfRowsAreSortedAndDistinct(t *testing.T) {
	m, err := parse(t, &line{}, Template{Name: "line:{ID}"}, Template{Name: "invoice:{invoice_id}:{Code}", Mode: lock.Shared})
	require.NoError(t, err)
	rows, err := m.RowsOf(t.Context(), []*line{
		{ID: 9, InvoiceID: ptr(7), Code: "a:b"},
		{ID: 10, InvoiceID: ptr(7), Code: "a:b"},
		{ID: 11, Code: "NULL gives no name"},
		{InvoiceID: ptr(0)}, // nor does a key that is yet to be generated
	})
	require.NoError(t, err)
	locks := m.Locks(rows)
	require.Equal(t, "invoice:0: invoice:7:a%3Ab line:10 line:11 line:9", names(locks))
	assert.Equal(t, []lock.Mode{lock.Shared, lock.Exclusive}, []lock.Mode{locks[1].Mode, locks[2].Mode})
}

func TestFieldOfAnEmbeddedStructDoesNotHideTheModelsOwn(t *testing.T) {
	type party struct {
		ID   int
		City string
	}
	type order struct {
		Buyer  party `gorm:"embedded;embeddedPrefix:buyer_"`
		ID     int   `gorm:"primaryKey"`
		Seller party `gorm:"embedded;embeddedPrefix:seller_"`
	}
	m, err := parse(t, &order{}, Template{Name: "order:{ID}:{seller_id}"})
	require.NoError(t, err)
	rows, err := m.RowsOf(t.Context(), &order{party{ID: 1}, 2, party{ID: 3}})
	require.NoError(t, err)
	assert.Equal(t, "order:2:3", names(m.Locks(rows)))

	_, err = parse(t, &order{}, Template{Name: "city:{City}"})
	assert.ErrorContains(t, err, "several embedded structs")
}
