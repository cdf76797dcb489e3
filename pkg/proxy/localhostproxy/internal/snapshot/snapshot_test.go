package snapshot

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// recorded returns a snapshot as version 1 encoded it. That file must never change.
func recorded(t testing.TB) (data []byte, descriptors []int) {
	data, err := os.ReadFile("testdata/version1.json")
	if err != nil {
		t.Fatal(err)
	}
	return data, []int{10, 11, 12, 13, 14, 15, 16}
}

func TestVersion1IsReadWhole(t *testing.T) {
	at := netip.MustParseAddrPort
	service := Service{Namespace: "zarf", Name: "registry", Port: "http"}
	way := func(client, endpoint string) Link {
		l := Link{Service: service, Client: at(client), Port: at("127.0.0.1:31999")}
		l.Endpoint, _ = netip.ParseAddrPort(endpoint)
		return l
	}
	looped := way("127.0.0.1:40004", "10.244.0.6:5000")
	looped.Passes = 2
	want := &Snapshot{
		Version: 1,
		Ports: []Port{
			{FD: 10, Address: at("127.0.0.1:31999"), Protocol: link.TCP, Service: service,
				Pins: []Pin{{Client: netip.MustParseAddr("127.0.0.1"), Endpoint: at("10.244.0.5:5000"), Idle: time.Minute}}},
			{FD: 11, Address: at("127.0.0.1:31999"), Protocol: link.UDP, Service: service, Refusing: true},
		},
		Clients: []Client{{FD: 12, Link: way("127.0.0.1:40001", ""), Waited: time.Second,
			Dials: []Dial{{FD: 13, Endpoint: at("10.244.0.5:5000"), Own: true, Patience: 2 * time.Second}}}},
		Conns: []Conn{{Link: way("127.0.0.1:40002", "10.244.0.5:5000"), Gone: true,
			ClientSide:   Side{FD: 14, Urgent: true, Full: true, Backlog: []byte("pending"), Sent: 1 << 33},
			EndpointSide: Side{FD: 15, Finished: true, Drained: true, Dead: true, Shut: true, ShutFirst: true}}},
		Flows: []Flow{
			{FD: 16, Link: way("127.0.0.1:40003", "10.244.0.5:5000"), Source: at("10.244.0.1:50001"), Open: true, Replied: true, Lasted: time.Hour, Idle: time.Second},
			{Link: looped, Source: at("10.244.0.1:50002"), Failed: true},
		},
	}
	data, descriptors := recorded(t)
	got, err := Decode(data, descriptors)
	if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{})); diff != "" || err != nil {
		t.Fatal(err, diff)
	}

	// While the version stays, the release before must read ours too.
	var compact bytes.Buffer
	err = json.Compact(&compact, data)
	if again, places := got.Encode(); err != nil || !bytes.Equal(again, compact.Bytes()) || !slices.Equal(places, descriptors) {
		t.Errorf("it is encoded as %s with %v", again, places)
	}
}

func TestSnapshotThatCannotBeTakenUpIsRefusedWithTheReason(t *testing.T) {
	for data, want := range map[string]string{
		`{"version": 2, "ports": "of another type"}`: "format version 2",
		`{}`:                              "format version 0",
		`{"version": 1`:                   "unexpected end",
		`{"version": 1, "ports": [{}]}`:   "needs 1 descriptors, and came with 0",
		`{"version": 1, "clients": [{}]}`: "waits for no dial",
		`{"version": 1, "conns": [{"client": "x"}]}`: "not an ip:port",
	} {
		if _, err := Decode([]byte(data), nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v, want %q", data, err, want)
		}
	}
}

func FuzzDecode(f *testing.F) {
	data, descriptors := recorded(f)
	random := rand.New(rand.NewPCG(1, 0))
	for range 500 {
		at, to := random.IntN(len(data)), random.IntN(len(data))
		f.Add(slices.Concat(data[:at], data[to:]), uint8(random.IntN(10)))
		edited := bytes.Clone(data)
		edited[at] = data[to]
		f.Add(edited, uint8(len(descriptors)))
	}
	f.Fuzz(func(t *testing.T, data []byte, count uint8) {
		descriptors := rand.Perm(int(count))
		s, err := Decode(data, descriptors)
		if err != nil {
			return
		}
		again, places := s.Encode()
		if _, err := Decode(again, places); err != nil || !slices.Equal(places, descriptors) {
			t.Errorf("the descriptors %v became %v, and the error is %v", descriptors, places, err)
		}
	})
}
