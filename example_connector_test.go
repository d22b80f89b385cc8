package applock_test

import (
	"context"
	"database/sql"
	"os"

	mysqldriver "github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
)

func ExampleConnector() {
	config, err := pgx.ParseConfig(os.Getenv("DATABASE_URL"))
	must(err)
	pool := sql.OpenDB(applock.Connector(stdlib.GetConnector(*config)))
	db, err := gorm.Open(postgres.New(postgres.Config{Conn: pool}))
	must(err)
	must(db.Use(applock.New()))
	defer func() { must(pool.Close()) }()

	// BEGIN and the lock go to the server in one message.
	must(applock.WithAppLock(db, "invoice:481", func(tx *gorm.DB) error {
		return tx.Exec("UPDATE invoices SET status = 'final' WHERE id = 481").Error
	}))
}

func ExampleConnector_mySQL() {
	connector, err := mysqldriver.MySQLDriver{}.OpenConnector(os.Getenv("DATABASE_DSN"))
	must(err)
	pool := sql.OpenDB(applock.Connector(connector))
	db, err := gorm.Open(mysql.New(mysql.Config{Conn: pool}))
	must(err)
	must(db.Use(applock.New()))
	must(pool.Close())
}

func ExampleDriverConn() {
	ctx := context.Background()
	config, err := pgx.ParseConfig(os.Getenv("DATABASE_URL"))
	must(err)
	pool := sql.OpenDB(applock.Connector(stdlib.GetConnector(*config)))
	defer func() { must(pool.Close()) }()
	conn, err := pool.Conn(ctx)
	must(err)
	defer func() { must(conn.Close()) }()

	err = conn.Raw(func(raw any) error {
		pgxConn := applock.DriverConn(raw).(*stdlib.Conn).Conn()
		_, err := pgxConn.CopyFrom(ctx, pgx.Identifier{"tags"}, []string{"name"}, pgx.CopyFromRows([][]any{{"new"}}))
		return err
	})
	must(err)
}
