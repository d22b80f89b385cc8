package sqltable

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"

	"gorm.io/gorm"
)

// execDeclared runs a T-SQL statement so that the server caches few plans for it. go-mssqldb
// declares each parameter with the length of its value, and each list of declarations gets a plan.
// So this calls sp_executesql itself, as the driver would, but with fixed declarations. The row
// count comes back in a parameter, which NOCOUNT cannot silence.
//
// args are strings, bytes and integers for @p1, @p2 and so on.
func execDeclared(ctx context.Context, pool gorm.ConnPool, statement string, args []any) (changed int64, _ error) {
	statement += "; SET @changed = @@ROWCOUNT;"
	output := sql.Named("changed", sql.Out{Dest: &changed})
	declarations, named := make([]string, len(args)), make([]any, len(args))
	for i, arg := range args {
		name, kind := fmt.Sprint("p", i+1), "bigint"
		switch arg := arg.(type) {
		case string:
			kind = "nvarchar(max)"
		case []byte:
			if kind = "varbinary(8000)"; len(arg) > 8000 { // max would make a seek on a key dearer
				kind = "varbinary(max)"
			}
		}
		declarations[i], named[i] = "@"+name+" "+kind, sql.Named(name, arg)
	}
	call := []any{sql.Named("stmt", statement), sql.Named("params", strings.Join(declarations, ",")+",@changed bigint OUTPUT")}
	_, err := pool.ExecContext(ctx, "sp_executesql", slices.Concat(call, named, []any{output})...)
	// A driver wrapper that adds a comment to each statement turns the call into one without arguments.
	const missingParameter = 201
	if ErrorNumber(err) == missingParameter {
		_, err = pool.ExecContext(ctx, statement, append(slices.Clip(args), output)...)
	}
	return changed, err
}

// ErrorNumber is SQL Server's number for err, or 0.
func ErrorNumber(err error) int32 {
	var raised interface{ SQLErrorNumber() int32 }
	if errors.As(err, &raised) {
		return raised.SQLErrorNumber()
	}
	return 0
}
