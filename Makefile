# PKGS and RUN narrow test, deflake and bench: make test PKGS=./internal/watch RUN=Relist
PKGS      ?= ./...
RUN       ?= .
COUNT     ?= 20
TESTFLAGS ?=

.PHONY: help build run servers test lint generate verify deflake bench

help: ## List the targets.
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  %-9s %s\n", $$1, $$2 }' Makefile

build: ## Build bin/crossplane.
	@echo "Building bin/crossplane. The first build takes a few minutes."
	@go build -o bin/crossplane ./cmd/crossplane

run: build ## Start a local control plane and compose the example.
	go build -o bin/function-example ./examples/function
	exec bin/crossplane dev --run-function function-example=bin/function-example --apply examples

servers: ## Find, fetch or build etcd and Kubernetes.
	go run ./internal/devplane/install

# Go's test cache cannot see the source of a binary that a test builds, hence -count.
test: servers ## Run every test, on real servers.
	go test -timeout 30m -count 1 -run '$(RUN)' $(TESTFLAGS) $(PKGS)

lint: ## Run golangci-lint and go vet.
	golangci-lint run ./...
	go vet ./...

generate: ## Update generated files.
	go generate ./...

verify: ## Run all that CI runs. Do this before you push.
	.ci/run

deflake: servers ## Repeat tests COUNT times in random order, until one fails.
	go test -timeout 0 -run '$(RUN)' -count $(COUNT) -shuffle on -failfast $(TESTFLAGS) $(PKGS)

bench: servers ## Run the benchmarks, one package at a time.
	go test -timeout 0 -p 1 -run '^$$' -bench '$(RUN)' -benchmem $(TESTFLAGS) $(PKGS)
