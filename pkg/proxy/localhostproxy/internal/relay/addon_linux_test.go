package relay

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
)

func TestConnectionThatIsHandedOverEndsAsADirectOneDoes(t *testing.T) {
	compareWithDirect(t, func(t *testing.T, f *fixture) *Conn {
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
	})
}
