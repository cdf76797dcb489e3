package localhostproxy

import (
	"errors"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

// passSeconds moves the clock in steps, each of which a sweep sees.
func (f *fixture) passSeconds(n int) {
	for range n {
		f.advance(time.Second)
	}
}

func TestSilentEndpointIsGivenUpOnlyOnceItHasLeftItsService(t *testing.T) {
	for _, how := range []string{"replaced", "the last one removed", "the Service deleted"} {
		t.Run(how, func(t *testing.T) {
			f := start(t)
			service, p := f.service(), f.passivePod()
			client, server := f.connect(f.set(service, p), p)
			wantRelayed(t, client, server)
			nettest.Mute(t, server)
			send(t, client, []byte("anyone?"))
			f.wantMetric("bytes_total direction=to_endpoint", len("pinganyone?"))
			for _, listed := range []pod{p, p.terminating(), p.unready()} {
				f.set(service, listed)
				f.passSeconds(15)
			}

			switch how {
			case "replaced":
				f.put(service, f.refusingPod())
			case "the last one removed":
				f.put(service)
			default:
				f.delete(service)
			}
			f.sync()
			f.passSeconds(5)
			wantEqual(t, "connections", 1, f.metric("active_connections"))
			f.passSeconds(7)
			wantEnd(t, client, unix.ECONNRESET)
		})
	}
}

func TestEndpointThatHasLeftMayReadSlowlyOrNotAtAll(t *testing.T) {
	f := start(t)
	service, p := f.service(), f.passivePod()
	client, server := f.connect(f.set(service, p), p)
	check(t, server.SetReadBuffer(256<<10))
	data := randomBytes(16 << 20)
	f.background(func() { _, _ = client.Write(data) })
	f.set(service)
	for rest := data; len(rest) > 0; rest = rest[4<<20:] {
		wantIdle(t)
		f.passSeconds(30)
		wantBytes(t, server, rest[:4<<20])
	}
	wantRelayed(t, client, server)
}

func TestIdleConnectionToAnEndpointThatHasLeftEndsOnlyIfThatIsSilent(t *testing.T) {
	alone(t, func() {
		f := start(t, func(s *settings) { s.Relay.GoneTimeout = 5 * time.Second })
		service, p := f.service(), f.passivePod()
		addr := f.set(service, p)
		var clients, servers [2]*net.TCPConn
		for i := range clients {
			clients[i], servers[i] = f.connect(addr, p)
			wantRelayed(t, clients[i], servers[i])
		}
		nettest.Mute(t, servers[0])
		f.set(service)
		wantEnd(t, clients[0], unix.ECONNRESET)
		wantRelayed(t, clients[1], servers[1])
	})
}

// wantSurvivesOutage takes real time, because the kernel's probes do.
func wantSurvivesOutage(t *testing.T, outage time.Duration, client, server *net.TCPConn) {
	t.Helper()
	nettest.Mute(t, server)
	time.Sleep(outage)
	nettest.Unmute(t, server)
	deadline := time.Now().Add(patience)
	check(t, errors.Join(client.SetDeadline(deadline), server.SetDeadline(deadline)))
	wantRelayed(t, client, server)
}

func TestIdleConnectionSurvivesAnOutageAfterItsEndpointWasMissingForOneSync(t *testing.T) {
	alone(t, func() {
		f := start(t)
		service, p := f.service(), f.passivePod()
		client, server := f.connect(f.set(service, p), p)
		wantRelayed(t, client, server)
		f.set(service)
		f.passSeconds(1)
		f.delete(service)
		f.sync()
		f.set(service, p)
		wantSurvivesOutage(t, 14*time.Second, client, server)
	})
}
