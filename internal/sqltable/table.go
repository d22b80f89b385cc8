// Package sqltable holds what the plugin's own tables share: names, DDL, migration, and running a
// statement.
package sqltable

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/gorm-applock/applock/internal/lock"
)

// Table spells the statements about one table for one engine. In a statement, ? is a parameter,
// {table} is the quoted name with its schema, {schema} is the quoted schema with its dot, and
// {name} is the bare name.
type Table struct {
	// Words, if set, fills in the caller's own placeholders first.
	Words *strings.Replacer

	dialect      *dialect
	schema, name string
	names        *strings.Replacer
}

var tableName = regexp.MustCompile(`^([a-z_][a-z0-9_]*\.)?[a-z_][a-z0-9_]*$`)

// New checks a GORM dialect's name, and a table given as "name" or "schema.name" whose parts have
// at most maxLength characters.
func New(dialectName, table string, maxLength int) (*Table, error) {
	schema, name := Split(table)
	if !tableName.MatchString(table) || max(len(schema), len(name)) > maxLength {
		return nil, fmt.Errorf("%w: table %.200q must be name or schema.name, each 1 to %d of a-z, 0-9 and _, not starting with a digit",
			lock.ErrInvalid, table, maxLength)
	}
	d, known := dialects[dialectName]
	if !known {
		return nil, fmt.Errorf("%w: dialect %q is not sqlserver, postgres, mysql or sqlite", lock.ErrUnsupported, dialectName)
	}
	prefix := ""
	if schema != "" {
		prefix = d.quote(schema) + "."
	}
	names := strings.NewReplacer("{table}", prefix+d.quote(name), "{schema}", prefix, "{name}", name)
	return &Table{dialect: d, schema: schema, name: name, names: names}, nil
}

// Split returns the parts of "name" or "schema.name".
func Split(table string) (schema, name string) {
	if schema, name, qualified := strings.Cut(table, "."); qualified {
		return schema, name
	}
	return "", table
}

// Render fills in a statement's placeholders, and spells its parameters as the driver does.
func (t *Table) Render(statement string) string {
	if t.Words != nil {
		statement = t.Words.Replace(statement)
	}
	statement = t.names.Replace(statement)
	if t.dialect.parameter == "" {
		return statement
	}
	var numbered strings.Builder
	for i, part := range strings.Split(statement, "?") {
		if i > 0 {
			numbered.WriteString(t.dialect.parameter + strconv.Itoa(i))
		}
		numbered.WriteString(part)
	}
	return numbered.String()
}

// RenderAll renders each statement.
func (t *Table) RenderAll(statements []string) []string {
	rendered := make([]string, len(statements))
	for i, statement := range statements {
		rendered[i] = t.Render(statement)
	}
	return rendered
}

// Script renders statements as the text of a migration file. Migration tools split such a file at
// semicolons, so a statement must have none inside.
func (t *Table) Script(statements []string) string {
	return strings.Join(t.RenderAll(statements), ";\n\n") + ";\n"
}
