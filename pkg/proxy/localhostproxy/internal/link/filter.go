package link

// Filter sees each socket before it is used. It is called from many goroutines, and must not block.
type Filter interface {
	// PreparePort may set options on a port's socket.
	PreparePort(port Socket, fd int) error
	// PrepareClient may set options on a TCP client's socket, which has inherited its port's.
	PrepareClient(fd int)
	// PrepareDial may set options on a socket that is to reach the endpoint of l.
	PrepareDial(l Link, fd int) error
	// AdmitConnection returns a TCP client's link with its tag, or false to have it reset.
	AdmitConnection(l Link, fd int) (tagged Link, admitted bool)
	// AdmitDatagram returns a datagram's link with its tag, or false to have it dropped. Datagrams
	// with different tags never share a flow. control has the kernel's control messages.
	AdmitDatagram(l Link, payload, control []byte) (tagged Link, admitted bool)
}

// NoFilter is the Filter that does nothing.
type NoFilter struct{}

func (NoFilter) PreparePort(Socket, int) error { return nil }
func (NoFilter) PrepareClient(int)             {}
func (NoFilter) PrepareDial(Link, int) error   { return nil }
