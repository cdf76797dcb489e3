package localhostproxy

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// handshakeMarker is the filter that applies Config.HandshakeMark.
type handshakeMarker struct {
	link.NoFilter
	mark uint32
}

func (m handshakeMarker) PreparePort(port link.Socket, fd int) error {
	if port.Protocol != link.TCP {
		return nil
	}
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, int(m.mark)))
}

func (handshakeMarker) PrepareClient(fd int) {
	// The socket has inherited the mark, which may mean something else on a later packet.
	// This takes no more privilege than setting it did.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, 0)
}
