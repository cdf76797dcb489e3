// Package tcp takes TCP clients from ports, and sees each through: package dial finds it
// an endpoint, and package relay carries its bytes. Each port and each client has
// goroutines of its own. A Server owns the clients' sockets, and borrows the ports.
package tcp
