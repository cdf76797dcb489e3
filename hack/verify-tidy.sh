#!/usr/bin/env bash
# Checks that go.mod and go.sum are tidy, in both modules.

source "$(dirname "$0")/lib.sh"

for module in . hack/tools; do
  GOWORK=off go -C "$module" mod tidy -diff || die "run: GOWORK=off go -C $module mod tidy"
done
