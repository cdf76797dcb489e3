#!/usr/bin/env bash
# Runs a command in a QEMU guest whose kernel has IPVS, and exits with its
# status. The guest sees this machine's files read-only, but for _output/junit.
#
#   hack/guest.sh uname -r

source "$(dirname "$0")/lib.sh"
source hack/lib-guest.sh

(($#)) || die "usage: hack/guest.sh COMMAND..."
need_guest || die "$GUEST_NEEDS"
in_guest "$@"
