// Package localhostproxy serves NodePort Services on a node's loopback
// addresses from userspace, so that no proxier needs route_localnet.
//
// A proxier makes one [Proxy] per IP family and hands it its Service and
// endpoint maps on every sync. The Proxy promises that:
//
//   - It holds one socket per NodePort, protocol and configured address, and
//     never a wildcard socket. A port without endpoints refuses clients but
//     stays bound. A port that another program holds is retried.
//   - A TCP port refuses while all its endpoints refuse, and holds SYNs back while they
//     are silent. It learns that from dials, and from probes that complete no handshake.
//   - A client is connected as long as one endpoint works. Endpoints that refuse
//     are skipped, silent ones get a parallel dial, and no client byte is sent
//     before one has won. A burst waits in the port's accept queue.
//   - Endings are truthful. A half-close is passed on, a clean close delivers
//     every byte, and every failure, the death of this process included,
//     reaches the other side as a reset.
//   - Open TCP connections outlive their endpoint and their Service.
//   - An idle TCP connection holds two descriptors and two goroutines, and an idle
//     UDP flow one of each. Neither holds a buffer or a pipe. Busy and stalled streams
//     share one budget of memory: see [SetStreamMemory].
//   - One Service's trouble stays its own. Some descriptors are always left for
//     the others and for the rest of the process, and no UDP reply goes to
//     another client.
//   - It makes no API call, and a sync waits neither for the network nor for a client.
//
// This package is the only one that knows Kubernetes' APIs and metrics. It turns
// the maps into a plan for internal/ports, and what comes back into metrics, logs
// and Events. The layers below work on Linux only: elsewhere the package compiles,
// and [New] returns an error.
package localhostproxy
