package engine

import "gorm.io/gorm/clause"

func (*postgres) FenceUpsert(c clause.Clause, _ clause.Column, held clause.Expression) clause.Clause {
	return fenceInWhere(c, "1 / CASE WHEN ? THEN 1 ELSE 0 END = 1", held)
}

func (sqlite) FenceUpsert(c clause.Clause, _ clause.Column, held clause.Expression) clause.Clause {
	return fenceInWhere(c, "abs(-9223372036854775807 - CASE WHEN ? THEN 0 ELSE 1 END) > 0", held)
}

// fenceInWhere fences an upsert with a condition of DO UPDATE that raises an error
// unless its one argument is true. It waits until the clause is built, as GORM
// turns an UpdateAll with nothing to update into DO NOTHING.
func fenceInWhere(c clause.Clause, condition string, held clause.Expression) clause.Clause {
	c.Builder = func(c clause.Clause, builder clause.Builder) {
		if upsert, ok := c.Expression.(clause.OnConflict); ok && !upsert.DoNothing {
			fence := clause.Expr{SQL: condition, Vars: []any{held}}
			if len(upsert.Where.Exprs) > 0 {
				fence = clause.Expr{SQL: "CASE WHEN ? THEN ? ELSE false END", Vars: []any{clause.And(upsert.Where.Exprs...), fence}}
			}
			upsert.Where = clause.Where{Exprs: []clause.Expression{fence}}
			c.Expression = upsert
		}
		c.Builder = nil
		c.Build(builder)
	}
	return c
}

// FenceUpsert fences MySQL's upsert, which has no WHERE and fires on every
// unique key. The first assignment sees the old row, and EXP(710) overflows in every
// SQL mode.
func (*mysql) FenceUpsert(c clause.Clause, key clause.Column, held clause.Expression) clause.Clause {
	if upsert, ok := c.Expression.(clause.OnConflict); ok {
		fence := clause.Assignment{
			Column: clause.Column{Name: key.Name},
			Value:  clause.Expr{SQL: "IF(EXP(IF(?, 0, 710)) = 1, ?, NULL)", Vars: []any{held, key}},
		}
		upsert.DoUpdates = append(clause.Set{fence}, upsert.DoUpdates...)
		c.Expression = upsert
	}
	return c
}
