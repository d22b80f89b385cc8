.PHONY: help test test-sqlite test-full test-oldest lint compatibility bench ci

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-15s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

test: ## Test every module, on the servers that are installed
	go test work

test-sqlite: ## Test every module, with no server
	APPLOCK_TEST_ENGINES=sqlite go test work

test-full: ## Test with the slow matrices and the race detector
	APPLOCK_TEST_FULL=1 go test -race -p 1 -timeout 20m work

test-oldest: ## Test the library with the oldest supported Go and modules
	.ci/oldest-go test ./...

lint: ## Build, vet and lint every module
	.ci/lint

compatibility: ## Check the API, stored rows and lock names of each release
	.ci/api-check
	.ci/format-check

bench: ## Run the benchmarks of the locks
	go test ./internal/bench -bench . -timeout 30m

ci: ## Run all that CI runs; installs servers, and needs root on Debian
	.ci/run
