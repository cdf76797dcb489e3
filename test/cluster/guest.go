package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/vishvananda/netns"
)

// In the QEMU guest, the control plane runs outside, at the machine's own
// speed, and the gateway relays to it.
const (
	// outerStateEnv is set in the guest, to the outer cluster's state directory.
	outerStateEnv = "LOCALHOSTPROXY_OUTER_STATE"
	// QEMU's user network takes this address to its own loopback.
	outerLoopback = "10.0.2.2"
)

// guestNetwork is the namespace that has the guest's network card. It is nil
// outside a guest.
var guestNetwork *Host

// findGuestNetwork must run while /proc still shows the guest's first process.
func findGuestNetwork() error {
	if os.Getenv(outerStateEnv) == "" {
		return nil
	}
	ns, err := netns.GetFromPath("/proc/1/ns/net")
	guestNetwork = &Host{Name: "guest", ns: ns}
	return err
}

// outerControlPlane is a control plane that runs outside the guest. Stopping it
// cuts the relay, which its clients cannot tell from a crash.
type outerControlPlane struct {
	stateDir string

	mu  sync.Mutex
	cut func() // Nil while stopped.
}

func (o *outerControlPlane) startAPIServer(_ context.Context, flags ...string) error {
	if len(flags) > 0 {
		return fmt.Errorf("the API server runs outside this guest, and cannot be given %q", flags)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.cut != nil {
		return errAPIServerRunning
	}
	listener, err := net.Listen("tcp", fmt.Sprintf(":%d", apiServerPort))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var relays sync.WaitGroup
	relays.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			relays.Go(func() { relayOut(ctx, client) })
		}
	})
	o.cut = func() {
		_ = listener.Close()
		cancel()
		relays.Wait()
	}
	return nil
}

// relayOut copies until ctx or either side ends. TLS needs no half-close, and
// tells the client of any failure here.
func relayOut(ctx context.Context, client net.Conn) {
	defer func() { _ = client.Close() }()
	server, err := guestNetwork.Dial(ctx, "tcp", fmt.Sprintf("%s:%d", outerLoopback, apiServerPort))
	if err != nil {
		return
	}
	defer func() { _ = server.Close() }()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pump := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		cancel()
	}
	go pump(server, client)
	go pump(client, server)
	<-ctx.Done()
}

func (o *outerControlPlane) stopAPIServer() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.cut != nil {
		o.cut()
		o.cut = nil
	}
}

func (o *outerControlPlane) logs() []Log {
	// The pattern is well formed.
	paths, _ := filepath.Glob(filepath.Join(o.stateDir, "tmp", "*.log"))
	var logs []Log
	for _, path := range paths {
		logs = append(logs, logFile{name: strings.TrimSuffix(filepath.Base(path), ".log"), path: path})
	}
	return logs
}

func (o *outerControlPlane) credentials() (*credentials, error) {
	servingCert, certErr := os.ReadFile(filepath.Join(o.stateDir, filepath.Base(servingCertFile)))
	tokens, tokenErr := os.ReadFile(filepath.Join(o.stateDir, filepath.Base(tokenFile)))
	c := &credentials{servingCert: servingCert}
	admin, kubeProxy, _ := strings.Cut(string(tokens), "\n")
	c.adminToken, _, _ = strings.Cut(admin, ",")
	c.kubeProxyToken, _, _ = strings.Cut(kubeProxy, ",")
	return c, errors.Join(certErr, tokenErr)
}
