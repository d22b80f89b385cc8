name: ci
on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # a vulnerability can be published when nothing is pushed
permissions:
  contents: read
concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}
jobs:
  # One job for each stage of .ci/run, on Debian, whose packages have the servers.
  stage:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-latest
    container: golang:1.26-bookworm
    timeout-minutes: ${{ matrix.minutes }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { stage: lint, minutes: 20 }
          - { stage: compatibility, minutes: 15 }
          - { stage: test, minutes: 60 }
          - { stage: fuzz, minutes: 15 }
          - { stage: locktable, minutes: 30 }
          - { stage: oldest, minutes: 40, oldest-go: true }
          - { stage: libtnb, minutes: 20 }
          - { stage: install, minutes: 20, oldest-go: true }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # .ci/install-check installs from the history
          persist-credentials: false
      - run: git config --global --add safe.directory '*'
      - name: Install the oldest supported Go
        if: matrix.oldest-go
        uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache: false
      - if: matrix.oldest-go
        run: echo "APPLOCK_OLDEST_GO=$(command -v go)" >> "$GITHUB_ENV"
      - name: Go back to the newest
        if: matrix.oldest-go
        uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          cache: false
      # Each stage builds with other flags or versions, so each has a cache of its own.
      - uses: actions/cache@v4
        with:
          path: |
            /go/pkg/mod
            ~/.cache/go-build
            .cache/golangci-lint
          key: go-${{ matrix.stage }}-${{ hashFiles('**/go.sum', '.ci/run') }}
          restore-keys: go-${{ matrix.stage }}-
      - run: .ci/run ${{ matrix.stage }}

  govulncheck:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          check-latest: true
          cache-dependency-path: "**/go.sum"
      - run: go install golang.org/x/vuln/cmd/govulncheck@v1.10.0
      - name: Every module, at the newest versions
        run: govulncheck work
      - name: The library and its command, at the versions that go install uses
        run: GOWORK=off govulncheck ./...

  sqlserver:
    name: sqlserver, READ_COMMITTED_SNAPSHOT ${{ matrix.rcsi }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        rcsi: ["off", "on"]
    env:
      APPLOCK_TEST_SQLSERVER_RCSI: ${{ matrix.rcsi }}
      APPLOCK_TEST_FULL: 1
      APPLOCK_TEST_ENGINES: sqlserver
      APPLOCK_TEST_REQUIRE: sqlserver
      APPLOCK_TEST_SQLSERVER_DSN: sqlserver://sa:Applock-test-1@127.0.0.1:1433?encrypt=disable
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          cache-dependency-path: "**/go.sum"
      - run: docker compose up --wait
      - run: go test -race -p 1 -timeout 30m work
