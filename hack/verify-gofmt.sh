#!/usr/bin/env bash
# Checks that all Go files are formatted.

source "$(dirname "$0")/lib.sh"

unformatted=$(find . -path ./_output -prune -o -name '*.go' -exec "$(go env GOROOT)/bin/gofmt" -s -l {} +)
[[ -z $unformatted ]] || die "run gofmt -s -w on:"$'\n'"$unformatted"
