// Package sock has sockets on the runtime's poller, and the calls on them that
// package net lacks. Only the methods named Await wait, and [Port.Accept].
package sock
