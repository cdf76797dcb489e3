package link

// Filter sees each client before anything is done for it, and each socket before it
// is bound or connected. It is called from many goroutines, and must not block.
type Filter interface {
	// PreparePort may set options on a port's socket.
	PreparePort(port Socket, fd int) error
	// PrepareDial may set options on a socket that is to reach the endpoint of l.
	PrepareDial(l Link, fd int) error
	// AdmitConnection returns a TCP client's tag, or false to have it reset.
	AdmitConnection(l Link, fd int) (tag uint8, admitted bool)
	// AdmitDatagram returns a datagram's tag, or false to have it dropped. Datagrams
	// with different tags never share a flow. control has the kernel's control messages.
	AdmitDatagram(l Link, payload, control []byte) (tag uint8, admitted bool)
}

// AdmitAll is the Filter that does nothing.
type AdmitAll struct{}

func (AdmitAll) PreparePort(Socket, int) error                    { return nil }
func (AdmitAll) PrepareDial(Link, int) error                      { return nil }
func (AdmitAll) AdmitConnection(Link, int) (uint8, bool)          { return 0, true }
func (AdmitAll) AdmitDatagram(Link, []byte, []byte) (uint8, bool) { return 0, true }
