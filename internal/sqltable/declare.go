package sqltable

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"

	"gorm.io/gorm"
)

// ExecDeclared runs a T-SQL statement so that the server caches few plans for it. go-mssqldb
// declares each parameter with the length of its value, and each list of declarations gets a plan.
// So this calls sp_executesql itself, as the driver would, but with fixed declarations.
//
// args are strings, bytes and integers for @p1, @p2 and so on, or named integer outputs.
func ExecDeclared(ctx context.Context, conn gorm.ConnPool, statement string, args ...any) (sql.Result, error) {
	declarations, named := make([]string, len(args)), make([]any, len(args))
	for i, arg := range args {
		param, kind := sql.Named(fmt.Sprint("p", i+1), arg), "bigint"
		switch arg := arg.(type) {
		case string:
			kind = "nvarchar(max)"
		case []byte:
			if kind = "varbinary(8000)"; len(arg) > 8000 { // max would make a seek on a key dearer
				kind = "varbinary(max)"
			}
		case sql.NamedArg:
			param, kind = arg, "bigint OUTPUT"
		}
		declarations[i], named[i] = "@"+param.Name+" "+kind, param
	}
	call := append([]any{sql.Named("stmt", statement), sql.Named("params", strings.Join(declarations, ","))}, named...)
	result, err := conn.ExecContext(ctx, "sp_executesql", call...)
	// A driver wrapper that adds a comment to each statement turns the call into one without arguments.
	const missingParameter = 201
	if raised := interface{ SQLErrorNumber() int32 }(nil); errors.As(err, &raised) && raised.SQLErrorNumber() == missingParameter {
		return conn.ExecContext(ctx, statement, args...)
	}
	return result, err
}
