package rootless

import (
	"net/netip"
	"testing"

	"github.com/rootless-containers/rootlesskit/v3/pkg/port"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

func socketAt(address string, protocol v1.Protocol) localhostproxy.Socket {
	return localhostproxy.Socket{Address: netip.MustParseAddrPort(address), Protocol: protocol}
}

func TestOwnMappingsAreRecognised(t *testing.T) {
	for proto, socket := range map[string]localhostproxy.Socket{
		"tcp4": socketAt("127.0.0.1:30080", v1.ProtocolTCP),
		"udp4": socketAt("127.0.1.1:53", v1.ProtocolUDP),
		"tcp6": socketAt("[::1]:30080", v1.ProtocolTCP),
		"udp6": socketAt("[::1]:65535", v1.ProtocolUDP),
	} {
		spec := specFor(socket)
		if child := netip.MustParseAddr(spec.ChildIP).Unmap(); spec.Proto != proto[:3] || child != socket.Address.Addr() {
			t.Errorf("the mapping of %s is %+v", socket, spec)
		}
		if got, ours := socketOf(spec); !ours || got != socket {
			t.Errorf("socketOf(%+v) = %s, %t; want %s, true", spec, got, ours, socket)
		}
	}
}

func TestOtherMappingsAreNeverTakenForOurs(t *testing.T) {
	for name, edit := range map[string]func(*port.Spec){
		"the same in effect":     func(s *port.Spec) { s.ChildIP = "127.0.0.1" },
		"a short mapped address": func(s *port.Spec) { s.ChildIP = "::ffff:127.0.0.1" },
		"no child address":       func(s *port.Spec) { s.ChildIP = "" },
		"no parent address":      func(s *port.Spec) { s.ParentIP = "" },
		"another child port":     func(s *port.Spec) { s.ChildPort++ },
		"another parent address": func(s *port.Spec) { s.ParentIP = "127.0.0.2" },
		"not on loopback":        func(s *port.Spec) { *s = specFor(socketAt("192.0.2.1:30080", v1.ProtocolTCP)) },
	} {
		spec := specFor(socketAt("127.0.0.1:30080", v1.ProtocolTCP))
		edit(&spec)
		if _, ours := socketOf(spec); ours {
			t.Errorf("%s: %+v counts as ours", name, spec)
		}
	}
}
