// Package e2e is the conformance suite for localhost NodePorts. It runs real
// binaries on a throwaway cluster, and uses only what an operator has: the API,
// flags, sockets, logs, metrics and /proc.
//
// Every spec carries exactly one of the labels nftables, iptables and ipvs, and
// one process runs each label. Run it with "make conformance".
package e2e
