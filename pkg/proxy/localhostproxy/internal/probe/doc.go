// Package probe asks endpoints whether they would take a TCP client, without
// becoming one: no probe completes a handshake. All probes of the process share one
// rate limit.
package probe
