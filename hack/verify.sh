#!/usr/bin/env bash
# Runs every hack/verify-*.sh. None of them edits a file.

source "$(dirname "$0")/lib.sh"

run_stages "" hack/verify-*.sh
