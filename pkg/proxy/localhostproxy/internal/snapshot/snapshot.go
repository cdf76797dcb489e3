// Package snapshot is the hand-over's format: all that a data path holds, as plain data
// that another process can take up. It owns nothing, and no layer keeps its state in these types.
//
// A release must decode what the one before it encoded. So fields may be added if their
// zero value is right for an older sender, and any other change takes a new Version.
package snapshot

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// Version is that of the encoding.
const Version = 1

// Snapshot is one IP family's. Its times are relative, in nanoseconds.
type Snapshot struct {
	Version int      `json:"version"`
	Ports   []Port   `json:"ports,omitempty"`
	Clients []Client `json:"clients,omitempty"`
	Conns   []Conn   `json:"conns,omitempty"`
	Flows   []Flow   `json:"flows,omitempty"`
}

// Service names one port of a Service.
type Service struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Port      string `json:"port,omitempty"`
}

// Link is the way that a connection or a flow takes.
type Link struct {
	Service  Service        `json:"service"`
	Client   netip.AddrPort `json:"client"`
	Port     netip.AddrPort `json:"port"`
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	// Passes counts the proxies like this one that the client has come through.
	Passes uint8 `json:"passes,omitempty"`
}

// FromLink returns l as the format has it.
func FromLink(l link.Link) Link {
	return Link{Service: Service(l.Service), Client: l.Client, Port: l.Port, Endpoint: l.Endpoint, Passes: l.Tag}
}

// ToLink undoes FromLink.
func (l Link) ToLink() link.Link {
	return link.Link{Service: link.Service(l.Service), Client: l.Client, Port: l.Port, Endpoint: l.Endpoint, Tag: l.Passes}
}

// Port is a bound socket.
type Port struct {
	FD       int            `json:"-"`
	Address  netip.AddrPort `json:"address"`
	Protocol link.Protocol  `json:"protocol"`
	Service  Service        `json:"service"`
	// Refusing is what the socket does, for whatever reason. It never holds SYNs back.
	Refusing bool   `json:"refusing,omitempty"`
	Pins     []Pin  `json:"pins,omitempty"`
	Health   Health `json:"health,omitzero"`
}

// Health is what is known of a TCP port's endpoints.
type Health struct {
	// Working is one that works. If there is none, Down has those that do not.
	Working netip.AddrPort `json:"working,omitzero"`
	Down    []Down         `json:"down,omitempty"`
}

// Down is an endpoint that would serve no client.
type Down struct {
	Endpoint netip.AddrPort `json:"endpoint"`
	// Errno is what a dial ends with.
	Errno syscall.Errno `json:"errno"`
}

// Pin is a client's affinity.
type Pin struct {
	Client   netip.Addr     `json:"client"`
	Endpoint netip.AddrPort `json:"endpoint"`
	Idle     time.Duration  `json:"idle"`
}

// Client waits for one of its dials to win.
type Client struct {
	FD int `json:"-"`
	Link
	Waited time.Duration `json:"waited"`
	Dials  []Dial        `json:"dials"`
}

// Dial is a connect in progress.
type Dial struct {
	FD       int            `json:"-"`
	Endpoint netip.AddrPort `json:"endpoint"`
	// Own is set if that is a sticky client's own.
	Own bool `json:"own,omitempty"`
	// Patience is how much longer it may be silent before it counts as that.
	Patience time.Duration `json:"patience"`
}

// Conn is a relayed connection. Its sockets have their keep-alive set.
type Conn struct {
	Link
	// Gone is set if the endpoint has left its Service.
	Gone         bool `json:"gone,omitempty"`
	ClientSide   Side `json:"clientSide"`
	EndpointSide Side `json:"endpointSide"`
}

// Side is all that is known of one of a connection's two sockets.
type Side struct {
	FD int `json:"-"`

	// What comes from this socket.

	// Urgent may be set if an urgent byte is among those that are unread. The socket tells that too.
	Urgent bool `json:"urgent,omitempty"`
	// Finished is set once its FIN has come, though bytes may be unread before it.
	Finished bool `json:"finished,omitempty"`
	// Drained is set once every byte that it will ever deliver has been read.
	Drained bool `json:"drained,omitempty"`
	// Dead is set once it has been reset or has timed out. What it had received
	// until then can still be read.
	Dead bool `json:"dead,omitempty"`

	// What goes to this socket.

	// Full is set while it takes no more, and the peer is not read meanwhile.
	Full bool `json:"full,omitempty"`
	// Shut is set once it has been sent a FIN, and ShutFirst if that was before its own.
	Shut      bool `json:"shut,omitempty"`
	ShutFirst bool `json:"shutFirst,omitempty"`
	// Backlog has the bytes that were read for it but did not fit.
	Backlog []byte `json:"backlog,omitempty"`
	Sent    int64  `json:"sent,omitempty"`
}

// Flow is a UDP flow, which has a descriptor only if it is Open.
type Flow struct {
	FD int `json:"-"`
	Link
	Source  netip.AddrPort `json:"source"`
	Open    bool           `json:"open,omitempty"`
	Failed  bool           `json:"failed,omitempty"`
	Replied bool           `json:"replied,omitempty"`
	// It was in use for Lasted, and has been Idle since.
	Lasted time.Duration `json:"lasted"`
	Idle   time.Duration `json:"idle"`
}

// descriptors returns the place of each, in the order in which they are passed.
func (s *Snapshot) descriptors() (places []*int) {
	for i := range s.Ports {
		places = append(places, &s.Ports[i].FD)
	}
	for i := range s.Clients {
		places = append(places, &s.Clients[i].FD)
		for j := range s.Clients[i].Dials {
			places = append(places, &s.Clients[i].Dials[j].FD)
		}
	}
	for i := range s.Conns {
		places = append(places, &s.Conns[i].ClientSide.FD, &s.Conns[i].EndpointSide.FD)
	}
	for i := range s.Flows {
		if s.Flows[i].Open {
			places = append(places, &s.Flows[i].FD)
		}
	}
	return places
}

// Encode returns JSON, and the descriptors that go with it.
func (s *Snapshot) Encode() (data []byte, descriptors []int) {
	s.Version = Version
	// Every field has an encoding.
	data, _ = json.Marshal(s)
	for _, fd := range s.descriptors() {
		descriptors = append(descriptors, *fd)
	}
	return data, descriptors
}

// Decode undoes Encode. Each descriptor ends up in exactly one place.
func Decode(data []byte, descriptors []int) (*Snapshot, error) {
	s := &Snapshot{}
	err := json.Unmarshal(data, s)
	// Another version may well have other fields, so that is the better thing to say.
	if s.Version != Version && (err == nil || s.Version != 0) {
		return nil, fmt.Errorf("the snapshot has format version %d, and this release knows only %d", s.Version, Version)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the snapshot: %w", err)
	}
	for _, c := range s.Clients {
		if len(c.Dials) == 0 {
			return nil, fmt.Errorf("the snapshot's client %s waits for no dial", c.Client)
		}
	}
	places := s.descriptors()
	if len(places) != len(descriptors) {
		return nil, fmt.Errorf("the snapshot needs %d descriptors, and came with %d", len(places), len(descriptors))
	}
	for i, place := range places {
		*place = descriptors[i]
	}
	return s, nil
}
