#!/usr/bin/env bash
# Runs the golangci-lint that hack/tools pins. Arguments name packages.

source "$(dirname "$0")/lib.sh"

[[ -e $BIN/golangci-lint ]] || say "Building golangci-lint (minutes, the first time)"
GOWORK=off go -C hack/tools build -ldflags=-w -o "$BIN/golangci-lint" github.com/golangci/golangci-lint/v2/cmd/golangci-lint
golangci-lint run "${@:-./...}"
(($#)) || (cd hack/tools && GOWORK=off golangci-lint run ./...)
