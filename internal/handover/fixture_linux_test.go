package handover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostprovider"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
	"github.com/localhostproxy/localhostproxy/test/cluster"
)

func TestMain(m *testing.M) {
	cluster.Isolate()
	os.Exit(m.Run())
}

const patience = 30 * time.Second

var testKey = []byte("0123456789abcdef0123456789abcdef")

func check(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

// fixture is two real proxies of one Service, and a connection through the old one.
type fixture struct {
	t              *testing.T
	old, next      *localhostproxy.Addon
	addr           string
	pod            net.Listener
	client, server net.Conn
}

var lastNodePort int32 = 30000

func start(t *testing.T) *fixture {
	lastNodePort++
	f := &fixture{t: t, addr: fmt.Sprint("127.0.0.1:", lastNodePort)}
	var err error
	f.pod, err = net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = f.pod.Close() })
	f.old, f.next = f.startProxy(), f.startProxy()
	f.client, f.server = f.connect()
	return f
}

func (f *fixture) startProxy() *localhostproxy.Addon {
	ctx := klog.NewContext(f.t.Context(), logr.Discard())
	proxy, err := localhostproxy.NewAddon(ctx, localhostproxy.Config{Family: v1.IPv4Protocol, Addresses: []netip.Addr{netip.MustParseAddr("127.0.0.1")}}, nil)
	check(f.t, err)
	f.t.Cleanup(func() { stop(proxy) })
	provider := localhostprovider.New(localhostprovider.Config{Reconcilers: map[v1.IPFamily]localhostprovider.Reconciler{v1.IPv4Protocol: proxy}})
	provider.OnServiceAdd(&v1.Service{ObjectMeta: metav1.ObjectMeta{Name: "web"}, Spec: v1.ServiceSpec{
		ClusterIP: "10.96.0.1", Ports: []v1.ServicePort{{Protocol: v1.ProtocolTCP, Port: 80, NodePort: lastNodePort}},
	}})
	provider.OnEndpointSliceAdd(&discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{discoveryv1.LabelServiceName: "web"}}, AddressType: discoveryv1.AddressTypeIPv4,
		Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"127.0.0.1"}}},
		Ports:     []discoveryv1.EndpointPort{{Name: new(""), Protocol: new(v1.ProtocolTCP), Port: new(int32(f.pod.Addr().(*net.TCPAddr).Port))}},
	})
	provider.OnServiceSynced()
	provider.OnEndpointSlicesSynced()
	go provider.Run(ctx)
	<-provider.Synced()
	return proxy
}

func stop(proxy *localhostproxy.Addon) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	localhostproxy.Shutdown(ctx, proxy.Proxy)
}

// connect waits until one of the proxies has the port.
func (f *fixture) connect() (client, server net.Conn) {
	f.t.Helper()
	deadline := time.Now().Add(patience)
	client, err := net.Dial("tcp", f.addr)
	for ; errors.Is(err, unix.ECONNREFUSED) && time.Now().Before(deadline); client, err = net.Dial("tcp", f.addr) {
		time.Sleep(10 * time.Millisecond)
	}
	check(f.t, errors.Join(err, f.pod.(*net.TCPListener).SetDeadline(deadline)))
	server, err = f.pod.Accept()
	check(f.t, err)
	f.t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	check(f.t, errors.Join(client.SetDeadline(deadline), server.SetDeadline(deadline), exchange(client, server)))
	return client, server
}

func exchange(a, b net.Conn) error {
	for _, ends := range [][2]net.Conn{{a, b}, {b, a}} {
		if _, err := io.WriteString(ends[0], "?"); err != nil {
			return err
		}
		if _, err := ends[1].Read(make([]byte, 1)); err != nil {
			return err
		}
	}
	return nil
}

// wantOwner wants the first connection to be whole, and with that proxy alone.
func (f *fixture) wantOwner(owner *localhostproxy.Addon) {
	f.t.Helper()
	check(f.t, exchange(f.client, f.server))
	for _, proxy := range []*localhostproxy.Addon{f.old, f.next} {
		if has := len(proxy.Connections()) > 0; has != (proxy == owner) {
			f.t.Fatalf("the old proxy has %v, and the next %v", f.old.Connections(), f.next.Connections())
		}
	}
}

// peer runs one until stopRunning is called.
func (f *fixture) peer(proxy *localhostproxy.Addon, node string, key []byte) (p *Peer, stopRunning func()) {
	return f.run(Config{NodeName: node, Proxies: []Proxy{proxy}, LoadKey: func(context.Context) ([]byte, error) { return key, nil }})
}

func alwaysCurrent() bool { return true }

func takeCurrent(w wire, proxies []Proxy) (int, error) {
	return take(w, proxies, alwaysCurrent, noRedirect{})
}

func giveSockets(w wire, proxies []Proxy) (int, error) {
	return give(w, proxies, bequest{})
}

func (f *fixture) run(config Config) (p *Peer, stopRunning func()) {
	config.Current = alwaysCurrent
	p = New(logr.Discard(), config)
	ctx, cancel := context.WithCancel(f.t.Context())
	ended := make(chan struct{})
	go func() {
		p.Run(ctx)
		close(ended)
	}()
	<-p.Ready()
	return p, func() {
		cancel()
		<-ended
	}
}

func socketPair(t testing.TB) (ends [2]socket) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "pair")
		conn, err := net.FileConn(file)
		check(t, errors.Join(err, file.Close()))
		ends[i] = socket{conn.(*net.UnixConn)}
		t.Cleanup(func() { _ = conn.Close() })
	}
	return ends
}
