// Package relay carries a TCP connection from the moment that it has two sockets
// until it ends.
//
// A half-close is passed on, a clean close delivers every byte, and any other
// end reaches the far side as a reset, after the bytes that came before it.
//
// Each socket has a goroutine that waits for it to be readable, and passes on what
// has come. That goroutine never waits for the other socket to have room: a
// short-lived one does. So a reset is seen even behind bytes that have nowhere to go.
package relay
