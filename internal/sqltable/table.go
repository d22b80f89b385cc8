// Package sqltable holds what the plugin's own tables share: names, DDL, migration, and running a statement.
package sqltable

import (
	"strconv"
	"strings"
)

// NumberParameters spells each ? as prefix and its position, or leaves it if prefix is empty.
// It is for SQL that goes straight to a connection, as Raw and Exec would corrupt it.
func NumberParameters(query, prefix string) string {
	if prefix == "" {
		return query
	}
	var numbered strings.Builder
	for i, part := range strings.Split(query, "?") {
		if i > 0 {
			numbered.WriteString(prefix + strconv.Itoa(i))
		}
		numbered.WriteString(part)
	}
	return numbered.String()
}
