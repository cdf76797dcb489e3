// Package redirect has the kernel send TCP clients of a served loopback port straight to
// the Service's cluster IP, where kube-proxy's rules carry them. The listeners stay
// underneath, for every client that is not redirected.
//
// It must never be worse than the relay without saying so:
//
//   - A port is redirected only once a check has been answered that went through the hook, as
//     its clients will. A predecessor's check counts, so a rollout leaves no gap.
//   - Where the relay can be reached, a port goes back to it at the first failed check, and so
//     does each client that could find no free source port.
//   - A check completes no handshake, and one that fails leaves no conntrack entry.
package redirect
