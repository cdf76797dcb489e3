package ports

import (
	"errors"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func TestClientWhoseDialsAreRefusedIsResetOnlyOnceThePortRefuses(t *testing.T) {
	f := start(t)
	addr := nettest.FreeAddress(t)
	endpoint, listener, _ := nettest.Listen(t)
	f.lead(link.Socket{Address: addr, Protocol: link.TCP}, "a", endpoint)
	f.pool.Recover(endpoint)
	f.Review(f.pool)
	nettest.Settle()
	nettest.Check(t, listener.Close())

	// Until the change is over, the port can neither be probed nor begin to refuse.
	f.changing.Lock()
	client, dialErr := net.Dial("tcp", addr.String())
	var early error
	if dialErr == nil {
		defer func() { _ = client.Close() }()
		early = readWithin(client, 300*time.Millisecond)
	}
	f.changing.Unlock()
	nettest.Check(t, dialErr)
	if !os.IsTimeout(early) {
		t.Fatalf("while the port still accepted, the client got error %v", early)
	}

	if err := readWithin(client, nettest.Patience); !errors.Is(err, unix.ECONNRESET) {
		t.Fatalf("the client got error %v, want a reset", err)
	}
	if _, err := net.Dial("tcp", addr.String()); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("its next try got error %v, want a refusal", err)
	}
}

func readWithin(c net.Conn, d time.Duration) error {
	if err := c.SetReadDeadline(time.Now().Add(d)); err != nil {
		return err
	}
	_, err := c.Read(make([]byte, 1))
	return err
}
