package model

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Found is what a look-up returns.
type Found struct {
	// Rows has a row for each set of names or, if the look-up is by key, every row.
	Rows []Row
	// Count is the number of rows that match.
	Count int64
}

// Limit bounds the names of a look-up.
type Limit struct {
	Names int
	// Exempt, if set, reports a name that does not count.
	Exempt func(lock.Lock) bool
}

// ErrTooManyKeys says that a look-up that Picks has found more keys than a write can list.
var ErrTooManyKeys = errors.New("too many keys")

var errReadAgain = errors.New("the query must be sent again")

// maxMoved is how often a read is sent again because data moved under it.
const maxMoved = 3

// Run reads the rows. It stops with ErrTooManyLocks as soon as they have too many names.
func (l Lookup) Run(ctx context.Context, c engine.Conn, purpose engine.Purpose, limit Limit) (Found, error) {
	// As a rule each result has a name of its own, so this many are enough to refuse.
	results := min(limit.Names, math.MaxInt32) + 1
	for moved := 0; ; {
		s := scanner{Lookup: l, limit: limit, seen: map[string]bool{}}
		var err error
		for i := 0; i < len(l.queries) && err == nil; i++ {
			err = c.Query(ctx, l.engine.Select(s.complete(l.queries[i], results), purpose), l.queries[i].vars, s.scan)
		}
		if err == nil && s.grouped && results > 0 && s.results == results {
			results = 0
		} else if err != nil && l.engine.Classify(err) == engine.Moved && moved < maxMoved {
			moved++
		} else if !errors.Is(err, errReadAgain) {
			return s.Found, err
		}
	}
}

// scanner collects the results of a look-up.
type scanner struct {
	Lookup
	Found
	limit          Limit
	results, names int
	// grouped says that the query returns each set of names once. If not, skipped is the number of
	// the statement's own columns, which come first.
	grouped bool
	skipped int
	// fields are those that the query selects, and asText the format of each one's column.
	fields []int
	asText []string
	// seen has the templates' fingerprints, by the template's position, and the names.
	seen map[string]bool
}

// complete selects the fields, then the fingerprints of the named ones, and then the count.
func (s *scanner) complete(q query, results int) engine.Query {
	m := s.model
	s.fields = m.named
	if s.perRow {
		s.fields = m.all()
	}
	s.grouped = !s.perRow && q.selected == ""
	var values, prints, groups []string
	s.asText = nil
	for _, i := range s.fields {
		column, f := s.columns[i], m.fields[i]
		if s.grouped {
			column = alias(i)
			groups = append(groups, column)
		}
		s.asText = append(s.asText, f.textFormat())
		values = append(values, fmt.Sprintf(s.asText[len(values)], column))
		if slices.Contains(m.named, i) {
			fingerprint := s.engine.Fingerprint(column, f.integer)
			prints = append(prints, fingerprint)
			if !f.integer { // the collation may equate two values
				groups = append(groups, fingerprint)
			}
		}
	}
	list := append(values, prints...)
	if !s.grouped {
		for n := range list { // or an ORDER BY could be ambiguous
			list[n] += " AS " + alias(n)
		}
		q.Head = "SELECT " + q.selected + strings.Join(list, ", ") + ", 1 FROM " + q.Head
		return q.Query
	}
	fields, merge := s.fields, s.joined && len(m.keys) > 0
	if merge {
		fields = m.all()
	}
	q.Head, q.Tail = "(SELECT "+s.aliased(fields)+" FROM "+q.Head, ") AS applock_rows"
	if merge { // a row counts once, however many it is joined to
		q.Head, q.Tail = "(SELECT DISTINCT * FROM "+q.Head, q.Tail+") AS applock_distinct"
	}
	q.Head = "SELECT " + strings.Join(list, ", ") + ", COUNT(*) FROM " + q.Head
	q.Tail, q.Limit = q.Tail+" GROUP BY "+strings.Join(groups, ", "), results
	return q.Query
}

func alias(n int) string { return "applock_" + strconv.Itoa(n) }

// aliased is a select list of the fields, each under its alias.
func (l Lookup) aliased(fields []int) string {
	var list []string
	for _, i := range fields {
		list = append(list, l.columns[i]+" AS "+alias(i))
	}
	return strings.Join(list, ", ")
}

func (s *scanner) scan(rows *sql.Rows) error {
	s.results++
	if s.results == 1 {
		types, err := rows.ColumnTypes()
		if err != nil {
			return err
		}
		s.skipped = max(len(types)-len(s.fields)-len(s.model.named)-1, 0)
		if err := s.checkTypes(types[s.skipped:]); err != nil {
			return err
		}
	}
	row, count, err := s.row(rows)
	if err != nil {
		return err
	}
	s.Count += count
	if s.picks && s.results > s.engine.MaxValues()/len(s.model.keys) {
		return ErrTooManyKeys
	}
	isNew := s.perRow
	for n, t := range s.model.templates {
		id := "\x00" + strconv.Itoa(n) + " " + t.fingerprint(row)
		if s.seen[id] {
			continue
		}
		s.seen[id], isNew = true, true
		if name, ok := t.name(row); ok && !s.seen[name] && (s.limit.Exempt == nil || !s.limit.Exempt(lock.Lock{Key: lock.Key{Name: name}})) {
			s.seen[name] = true
			s.names++
		}
	}
	if isNew {
		s.Rows = append(s.Rows, row)
	}
	if s.names > s.limit.Names {
		return fmt.Errorf("%w: the rows of model %s have more than %d names, which is MaxLocks",
			lock.ErrTooManyLocks, s.model.schema.Name, s.limit.Names)
	}
	return nil
}

// checkTypes has the query sent again if a column must be read as text.
func (s *scanner) checkTypes(types []*sql.ColumnType) (err error) {
	for n := 0; n < len(s.fields) && n < len(types); n++ {
		f := s.model.fields[s.fields[n]]
		if format := s.engine.AsText(types[n].DatabaseTypeName()); format != "" && format != s.asText[n] && f.IndirectFieldType.Kind() != reflect.Slice {
			f.asText.Store(&format)
			err = errReadAgain
		}
	}
	return err
}

func (s *scanner) row(rows *sql.Rows) (row Row, count int64, err error) {
	m := s.model
	row = make(Row, len(m.fields))
	dest := slices.Grow(slices.Repeat([]any{new(any)}, s.skipped), len(s.fields)+len(m.named)+1)
	for _, i := range s.fields {
		dest = append(dest, m.fields[i].scanTarget())
	}
	prints := make([]sql.NullString, len(m.fields))
	for _, i := range s.fields {
		if slices.Contains(m.named, i) {
			dest = append(dest, &prints[i])
		}
	}
	err = rows.Scan(append(dest, &count)...)
	for n := 0; n < len(s.fields) && err == nil; n++ {
		i := s.fields[n]
		row[i], err = m.fields[i].value(dest[s.skipped+n])
		row[i].fingerprint = nullFingerprint
		if prints[i].Valid {
			row[i].fingerprint = prints[i].String + ":"
		}
	}
	return row, count, err
}
