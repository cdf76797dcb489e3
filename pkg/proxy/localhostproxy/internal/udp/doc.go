// Package udp relays datagrams. A flow links one client to one endpoint, through a socket
// of its own. Each port has a goroutine that passes its clients' datagrams on, and each
// flow has one that passes the replies back. A Server owns the flows, and borrows the ports.
package udp
