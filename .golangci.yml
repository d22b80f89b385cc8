version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - wastedassign
  settings:
    # Imports point only down this list of packages. Tests are exempt.
    depguard:
      rules:
        add-ons:
          list-mode: strict
          files: ["${base-path}/{once,outbox,slogapplock,applocktest}/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock$
            - github.com/gorm-applock/applock/once$
            - github.com/gorm-applock/applock/internal/gormx
        otelapplock:
          list-mode: strict
          files: ["${base-path}/otelapplock/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - go.opentelemetry.io/otel$
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/codes
            - go.opentelemetry.io/otel/metric
            - go.opentelemetry.io/otel/trace
            - github.com/gorm-applock/applock$
            - github.com/gorm-applock/applock/internal/gormx
        command:
          list-mode: strict
          files: ["${base-path}/cmd/applock/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - gorm.io/driver
            - github.com/go-sql-driver/mysql
            - github.com/jackc/pgx/v5
            - github.com/microsoft/go-mssqldb
            - github.com/gorm-applock/applock$
            - github.com/gorm-applock/applock/internal/engine
            - github.com/gorm-applock/applock/internal/lock
        analyzer:
          list-mode: strict
          files: ["${base-path}/cmd/applockvet/**"]
          allow:
            - $gostd
            - golang.org/x/tools
        # Neither the root nor a package below it imports a driver.
        root:
          list-mode: strict
          files: ["${base-path}/*.go", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/write
            - github.com/gorm-applock/applock/internal/model
            - github.com/gorm-applock/applock/internal/txn
            - github.com/gorm-applock/applock/internal/session
            - github.com/gorm-applock/applock/internal/acquire
            - github.com/gorm-applock/applock/internal/queue
            - github.com/gorm-applock/applock/internal/engine
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/lock
        write:
          list-mode: strict
          files: ["${base-path}/internal/write/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/model
            - github.com/gorm-applock/applock/internal/txn
            - github.com/gorm-applock/applock/internal/session
            - github.com/gorm-applock/applock/internal/acquire
            - github.com/gorm-applock/applock/internal/queue
            - github.com/gorm-applock/applock/internal/engine
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/lock
        model:
          list-mode: strict
          files: ["${base-path}/internal/model/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/txn
            - github.com/gorm-applock/applock/internal/session
            - github.com/gorm-applock/applock/internal/acquire
            - github.com/gorm-applock/applock/internal/queue
            - github.com/gorm-applock/applock/internal/engine
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/lock
        txn:
          list-mode: strict
          files: ["${base-path}/internal/txn/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/session
            - github.com/gorm-applock/applock/internal/acquire
            - github.com/gorm-applock/applock/internal/queue
            - github.com/gorm-applock/applock/internal/engine
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/lock
        session:
          list-mode: strict
          files: ["${base-path}/internal/session/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/acquire
            - github.com/gorm-applock/applock/internal/queue
            - github.com/gorm-applock/applock/internal/engine
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/lock
        acquire:
          list-mode: strict
          files: ["${base-path}/internal/acquire/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/queue
            - github.com/gorm-applock/applock/internal/engine
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/lock
        queue:
          list-mode: strict
          files: ["${base-path}/internal/queue/**", "!$test"]
          allow:
            - $gostd
            - github.com/gorm-applock/applock/internal/lock
          deny:
            - {pkg: database/sql, desc: the queue knows no SQL}
        engine:
          list-mode: strict
          files: ["${base-path}/internal/engine/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/engine
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/lock
        gormx:
          list-mode: strict
          files: ["${base-path}/internal/gormx/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/lock
        connector:
          list-mode: strict
          files: ["${base-path}/internal/connector/**", "!$test"]
          allow: [$gostd]
        lock:
          list-mode: strict
          files: ["${base-path}/internal/lock/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/text
    misspell:
      ignore-rules: [cancelled, cancelling]
issues:
  max-same-issues: 0
formatters:
  enable: [gofmt]
