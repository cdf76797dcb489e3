package relay

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
)

// handOver returns what a successor makes of the last connection, which must be paused.
func handOver(t *testing.T, f *fixture) *Conn {
	var exported snapshot.Conn
	exported.ClientSide, exported.EndpointSide = f.conn.Export()
	data, descriptors := (&snapshot.Snapshot{Conns: []snapshot.Conn{exported}}).Encode()
	for i, fd := range descriptors {
		var err error
		descriptors[i], err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		nettest.Check(t, err)
	}
	f.conn.Relinquish()
	s, err := snapshot.Decode(data, descriptors)
	nettest.Check(t, err)
	return f.Import(link.Service{}, s.Conns[0].ClientSide, s.Conns[0].EndpointSide)
}

func TestConnectionThatIsHandedOverEndsAsADirectOneDoes(t *testing.T) {
	compareWithDirect(t, handOver)
}

func TestHandOverCutsDownNoBufferThatHoldsBytes(t *testing.T) {
	f := start(t)
	ends := f.relayed(t)
	pass(t, ends, 4*largeBatch)
	f.pause()
	_, err := ends[1].Write(make([]byte, 4*smallUnsent))
	nettest.Check(t, err)
	buffer := func(c *Conn) int {
		size, err := unix.GetsockoptInt(c.endpoint.FD, unix.SOL_SOCKET, unix.SO_RCVBUF)
		nettest.Check(t, err)
		return size
	}
	before := buffer(f.conn)

	successor := handOver(t, f)
	defer successor.Relinquish()
	successor.tune()
	if after := buffer(successor); after < before {
		t.Errorf("the buffer went from %d bytes to %d", before, after)
	}
}
