// Package dial finds an endpoint for a TCP client: a client in, a connected endpoint out.
// An endpoint that refuses is skipped, one that is silent gets a parallel dial, and the
// first to connect wins. The client's socket is not read meanwhile.
package dial
