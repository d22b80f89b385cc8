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
    depguard:
      rules:
        # The library imports no driver and no framework.
        library:
          list-mode: strict
          files: ["${base-path}/*.go", "${base-path}/{once,outbox,applockhttp,slogapplock,applocktest}/**", "${base-path}/internal/{write,model,txn,session,acquire,queue,engine,txstate,sqltable,connector,gormx,lock,httpx}/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - golang.org/x/text
            - github.com/gorm-applock/applock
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
            - go.opentelemetry.io/otel/propagation
            - go.opentelemetry.io/otel/trace
            - github.com/gorm-applock/applock
        # Each layer imports only those after it.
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
            - github.com/gorm-applock/applock/internal/engine$
            - github.com/gorm-applock/applock/internal/txstate
            - github.com/gorm-applock/applock/internal/sqltable
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/gormx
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
            - github.com/gorm-applock/applock/internal/engine$
            - github.com/gorm-applock/applock/internal/txstate
            - github.com/gorm-applock/applock/internal/sqltable
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/gormx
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
            - github.com/gorm-applock/applock/internal/engine$
            - github.com/gorm-applock/applock/internal/txstate
            - github.com/gorm-applock/applock/internal/sqltable
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/lock
            - github.com/gorm-applock/applock/internal/engine/dialect
        session:
          list-mode: strict
          files: ["${base-path}/internal/session/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/acquire
            - github.com/gorm-applock/applock/internal/queue
            - github.com/gorm-applock/applock/internal/engine$
            - github.com/gorm-applock/applock/internal/txstate
            - github.com/gorm-applock/applock/internal/sqltable
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/lock
        acquire:
          list-mode: strict
          files: ["${base-path}/internal/acquire/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/queue
            - github.com/gorm-applock/applock/internal/engine$
            - github.com/gorm-applock/applock/internal/txstate
            - github.com/gorm-applock/applock/internal/sqltable
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/lock
            - github.com/gorm-applock/applock/internal/engine/dialect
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
            - github.com/gorm-applock/applock/internal/txstate
            - github.com/gorm-applock/applock/internal/sqltable
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/lock
        txstate:
          list-mode: strict
          files: ["${base-path}/internal/txstate/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/sqltable
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/lock
        sqltable:
          list-mode: strict
          files: ["${base-path}/internal/sqltable/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/connector
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/lock
        connector:
          list-mode: strict
          files: ["${base-path}/internal/connector/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/gormx
            - github.com/gorm-applock/applock/internal/lock
        gormx:
          list-mode: strict
          files: ["${base-path}/internal/gormx/**", "!$test"]
          allow:
            - $gostd
            - gorm.io/gorm
            - github.com/gorm-applock/applock/internal/lock
        lock:
          list-mode: strict
          files: ["${base-path}/internal/lock/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/text
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    rules:
      # The interfaces of package engine document these methods.
      - path: ^internal/engine/(mysql|postgres|sqlite|sqlserver)/
        linters: [revive]
        text: exported method Engine\.\w+ should have comment
issues:
  max-same-issues: 0
formatters:
  enable: [gofmt]
