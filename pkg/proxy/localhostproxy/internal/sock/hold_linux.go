package sock

import (
	"math"

	"golang.org/x/sys/unix"
)

// Hold makes a TCP port drop SYNs, or take them again. A client that tries again after
// that connects late. Only one that sends with the highest TTL is not held back.
func (p *Port) Hold(on bool) error {
	if !on {
		return p.setLeastTTL(p.FD, 0)
	}
	p.hasHeld.Store(true)
	// Unlike a socket filter, this needs no privilege.
	return p.setLeastTTL(p.FD, math.MaxUint8)
}

func (p *Port) setLeastTTL(fd, ttl int) error {
	if p.Address.Addr().Is4() {
		return setOption(fd, unix.IPPROTO_IP, unix.IP_MINTTL, ttl)
	}
	return setOption(fd, unix.IPPROTO_IPV6, unix.IPV6_MINHOPCOUNT, ttl)
}

// unhold is for an accepted socket. A handshake that was under way when the port began to hold has inherited that.
func (p *Port) unhold(fd int) {
	if p.hasHeld.Load() {
		_ = p.setLeastTTL(fd, 0)
	}
}
