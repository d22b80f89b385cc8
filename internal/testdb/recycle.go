package testdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// A PostgreSQL database is 300 files, and to create or drop it takes checkpoints. To empty one costs
// far less, so a throwaway server hands a test's database to a later test, under a new name.

// emptyDatabase fails if the test has changed something that it cannot undo.
const emptyDatabase = `DO $$ DECLARE
	installed int := (SELECT age(xmin) FROM pg_database WHERE datname = 'template0');
	own pg_database := (SELECT d FROM pg_database d WHERE datname = current_database());
	name text;
BEGIN
	FOR name IN SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_|^information_schema$' LOOP
		EXECUTE format('DROP SCHEMA %I CASCADE', name);
	END LOOP;
	IF own.datacl IS NOT NULL OR own.datconnlimit <> -1 OR own.datdba <> current_user::regrole
		OR EXISTS (SELECT FROM pg_db_role_setting WHERE setdatabase = own.oid)
		OR EXISTS (SELECT FROM pg_proc WHERE age(xmin) < installed)
		OR EXISTS (SELECT FROM pg_class WHERE age(xmin) < installed)
		OR EXISTS (SELECT FROM pg_default_acl) OR EXISTS (SELECT FROM pg_publication) THEN
		RAISE 'changed';
	END IF;
	CREATE SCHEMA public AUTHORIZATION pg_database_owner;
	GRANT USAGE ON SCHEMA public TO PUBLIC;
END $$`

// recycle keeps the database for takeSpare if it can, and reports whether its name is gone.
func (d *Database) recycle(ctx context.Context) bool {
	s := d.server
	if s.process == nil || !s.copiesFiles {
		return false
	}
	spare := d.name + "_spare" // once that is its name, nothing of the old test can be connected
	if s.admin.WithContext(ctx).Exec("ALTER DATABASE "+d.name+" RENAME TO "+spare).Error != nil {
		return false
	}
	if s.empty(ctx, spare) != nil {
		s.admin.WithContext(ctx).Exec("DROP DATABASE " + spare + " WITH (FORCE)")
		return true
	}
	s.ddl.Lock()
	defer s.ddl.Unlock()
	s.spares = append(s.spares, spare)
	return true
}

func (s *server) empty(ctx context.Context, database string) error {
	dsn, err := rewriteDSN(Postgres, s.dsn, database, "")
	if err != nil {
		return err
	}
	conn, err := pgx.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	defer s.endSessions(ctx, database)
	defer func() { _ = conn.Close(ctx) }()
	_, err = conn.Exec(ctx, emptyDatabase)
	return err
}

// takeSpare returns the name of a recycled database, or "".
func (s *server) takeSpare() (name string) {
	s.ddl.Lock()
	defer s.ddl.Unlock()
	if len(s.spares) > 0 {
		name, s.spares = s.spares[0], s.spares[1:]
	}
	return name
}

// endSessions saves the 100 ms that DROP and RENAME sleep if they find a session, even one that is closing.
func (s *server) endSessions(ctx context.Context, database string) {
	const query = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = ?"
	for range 20 {
		if s.admin.WithContext(ctx).Exec(query, database).RowsAffected == 0 {
			return
		}
		time.Sleep(2 * time.Millisecond)
	}
}
