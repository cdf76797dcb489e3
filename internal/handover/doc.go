// Package handover passes everything that an add-on holds to its successor on the
// same node. docs/internals/add-on.md describes the messages, and testdata has a recording.
//
// The pods share only the network namespace, so they meet at an abstract Unix socket,
// which any local process can reach. Nothing passes until each side has proved that
// it knows the key.
//
// The successor owns the sockets exactly if its last message was delivered, and the
// predecessor shuts its socket for reading before it gives up on that message. So
// whichever side dies or hangs, and when, the two never both relay.
package handover
