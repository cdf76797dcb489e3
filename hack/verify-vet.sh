#!/usr/bin/env bash
# Runs go vet on all packages and their tests.

source "$(dirname "$0")/lib.sh"

go vet ./...
GOWORK=off go -C hack/tools vet ./...
