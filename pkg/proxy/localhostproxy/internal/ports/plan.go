// Package ports keeps the sockets that a plan asks for bound, and makes each accept,
// refuse or hold SYNs back. A Table owns those sockets and the layers below it, and borrows
// the pools. Only package localhostproxy calls it, from any goroutine.
package ports

import (
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
)

// Plan has every socket that should be open.
type Plan map[link.Socket]Target

// Target is what a socket leads to.
type Target struct {
	Pool *pool.Pool
	// UID is that of the pool's Service, or empty.
	UID string
	// HasEndpoints is false if clients are to be refused.
	HasEndpoints bool
}
