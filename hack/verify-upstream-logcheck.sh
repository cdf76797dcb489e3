#!/usr/bin/env bash
# Holds the packages that go into Kubernetes to its rules for structured and
# contextual logging.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

logcheck=$(GOWORK=off go -C hack/tools tool -n logcheck)
"${logcheck}" -check-structured -check-contextual -check-value -check-with-helpers \
  ./pkg/proxy/localhostproxy/... ./hack/upstream/localhosthook
