name: ci
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  checks:
    runs-on: ubuntu-latest
    container: golang:1.26-bookworm
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      # The oldest supported Go, which .ci/oldest-go runs, and then the newest.
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache: false
      - run: echo "APPLOCK_OLDEST_GO=$(command -v go)" >> "$GITHUB_ENV"
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
          cache: false
      - run: git config --global --add safe.directory '*' && .ci/run
  sqlserver:
    name: sqlserver, READ_COMMITTED_SNAPSHOT ${{ matrix.rcsi }}
    runs-on: ubuntu-latest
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
      - uses: actions/setup-go@v5
        with:
          go-version: "1.26"
      - run: docker compose up --wait
      - run: go test -race -p 1 -timeout 30m work
