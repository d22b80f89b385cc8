package gormx

import (
	"database/sql"
	"iter"
	"reflect"
	"slices"

	"gorm.io/gorm"
)

// The callbacks that choose a statement's pool: dbresolver's, and the plugin's under JoinContext.
const (
	ResolveCallback = "gorm:db_resolver"
	JoinCallback    = "applock:join_context"
)

// OnSource returns a copy of db, with its conditions, that is routed as a write would be.
// dbresolver leaves a transaction on the default pool, or even on a replica.
func OnSource(db *gorm.DB) *gorm.DB {
	// Scopes drops the conditions that db would not pass on, as those of a hook's handle. It
	// copies the statement, except that of a chain; a Context copies that.
	session := gorm.Session{}
	instance := db.Scopes()
	if instance == db {
		session.Context = db.Statement.Context
	}
	db = instance.Session(&session)
	if resolve := resolverOf(db); resolve != nil {
		resolve(db)
	}
	if join := db.Callback().Create().Get(JoinCallback); join != nil {
		join(db)
	}
	return db
}

// resolverOf returns dbresolver's callback for writes, if it has a say in db's pool.
func resolverOf(db *gorm.DB) Callback {
	if _, pinned := db.Statement.ConnPool.(*sql.Conn); pinned {
		return nil
	}
	return db.Callback().Create().Get(ResolveCallback)
}

// resolverTries makes it all but certain that a random policy has shown each of a dozen sources.
const resolverTries = 512

// Sources yields the pools to which db's statement could go if it were a write, each any number of
// times. dbresolver does not list the sources of a table, so this asks it again and again.
func Sources(db *gorm.DB) iter.Seq[*sql.DB] {
	return choices(db, resolverOf(db))
}

func choices(db *gorm.DB, resolve Callback) iter.Seq[*sql.DB] {
	return func(yield func(*sql.DB) bool) {
		own := db.Statement.ConnPool
		defer func() { db.Statement.ConnPool = own }()
		for range resolverTries {
			if resolve != nil {
				resolve(db)
			}
			pool, _ := Unwrap(db.Statement.ConnPool)
			if !yield(SQLDB(db.Config, pool)) || resolve == nil {
				return
			}
		}
	}
}

// HasResolver reports whether dbresolver is registered.
func HasResolver(db *gorm.DB) bool { return db.Plugins[ResolveCallback] != nil }

// OnPool returns a copy of db, with its table, whose statement is on pool.
func OnPool(db *gorm.DB, pool gorm.ConnPool) *gorm.DB {
	db = db.WithContext(db.Statement.Context)
	db.Statement.ConnPool = pool
	return db
}

// SourcesOf lists the pools of [Sources], as if db were in no transaction.
func SourcesOf(db *gorm.DB) (sources []*sql.DB) {
	for source := range Sources(OnPool(db, db.ConnPool)) {
		if source != nil && !slices.Contains(sources, source) {
			sources = append(sources, source)
		}
	}
	return sources
}

// ResolverNames lists the tables and names that have a resolver of their own. dbresolver exports only
// their pools, and does not tell the sources from the replicas.
func ResolverNames(db *gorm.DB) (names []string) {
	resolver := reflect.Indirect(reflect.ValueOf(db.Plugins[ResolveCallback]))
	if resolver.Kind() != reflect.Struct || resolver.FieldByName("resolvers").Kind() != reflect.Map {
		return nil
	}
	for name := range resolver.FieldByName("resolvers").Seq() {
		names = append(names, name.String())
	}
	slices.Sort(names)
	return names
}

// SameDatabase returns pool, and the others that dbresolver's settings put on its database: the sources
// and replicas of db's table, and those of all other tables. The default pool counts among the latter,
// as dbresolver leaves a Transaction there.
func SameDatabase(db *gorm.DB, pool *sql.DB) map[*sql.DB]bool {
	same := map[*sql.DB]bool{pool: true}
	if !HasResolver(db) {
		return same
	}
	own, _ := Unwrap(db.ConnPool)
	table, other := OnPool(db, own), OnPool(Reset(db), own)
	for handle, pools := range map[*gorm.DB][]*sql.DB{table: nil, other: {SQLDB(db.Config, own)}} {
		pools = slices.AppendSeq(pools, Sources(handle))
		pools = slices.AppendSeq(pools, choices(handle, db.Callback().Query().Get(ResolveCallback)))
		if slices.Contains(pools, pool) {
			for _, each := range pools {
				same[each] = true
			}
		}
	}
	return same
}

// SourceOf returns a pool that db's statement could go to if it were a write, or that of its transaction.
func SourceOf(db *gorm.DB) *sql.DB {
	for source := range Sources(db) {
		return source
	}
	return nil
}
