package localhostproxy

import (
	"fmt"
	"io"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func TestOneGoodEndpointServesEveryClient(t *testing.T) {
	f := start(t)
	silent, refusing, good := f.silentPod(), f.refusingPod(), f.pod("good")
	addr := f.setUnprobed(f.service(), good, silent, refusing)
	for i := range 200 {
		c, request := f.dial(addr), fmt.Sprint("request ", i)
		send(t, c, []byte(request))
		check(t, c.CloseWrite())
		reply, err := io.ReadAll(c)
		check(t, err)
		wantEqual(t, "reply", fmt.Sprintf("%-*s%s", greetingSize, "good", request), string(reply))
	}
	wantEqual(t, "connections that the endpoint got", 1+200, good.clients.Load())
	// A client waits only if it is sent to the silent endpoint. Without a
	// back-off that would be one in three.
	for _, reason := range []string{"timeout", "refused"} {
		if n := f.metric("dial_failures_total reason=" + reason); n < 1 || n > 8 {
			t.Errorf("%d dials failed with reason %s, want a few", n, reason)
		}
	}
	f.wantMetric("connections_total result=connected", 1+200)
	f.wantLogged(0, "ERROR")
}

func TestRefusingAndUnreachableEndpointsAreSkippedAtOnce(t *testing.T) {
	f := start(t, withoutParallelDials)
	refusing := f.refusingPod()
	stranded, strand := f.strandedPod("stranded")
	strand()
	wantEqual(t, "answers", tally{"good": 2}, f.survey(f.setUnprobed(f.service(), f.pod("good"), refusing.local()), 2))
	wantEqual(t, "answer", "good", f.who(f.setUnprobed(f.service(externalLocal), f.pod("good"), stranded.local())))
	f.wantMetric("dial_failures_total reason=refused", 1)
	f.wantMetric("dial_failures_total reason=unreachable", 1)
}

func TestSilentEndpointsCostAClientThirtySecondsAtMost(t *testing.T) {
	f := start(t, neverHolding)
	client := f.dial(f.set(f.service(), f.silentPod(), f.silentPod()))
	eventuallyEqual(t, "dials under way", 2, f.dialsUnderWay)
	f.advance(25 * time.Second)
	wantEqual(t, "dials still under way", 2, f.dialsUnderWay())
	f.advance(5 * time.Second)
	wantEqual(t, "clients turned away", 1, f.metric("connections_total result=endpoints_failed"))
	wantEnd(t, client, unix.ECONNRESET)
	f.wantMetric("dial_failures_total reason=timeout", 2)
	f.wantLogged(1, "timed out")
}

func TestSlowEndpointCanStillWinAndLosersGetNoByte(t *testing.T) {
	alone(t, func() {
		f := start(t, func(s *settings) { s.Dial.Timeout = never })
		slow, other := f.silentPod(), f.silentPod()
		client := f.dial(f.set(f.service(), slow, other))
		send(t, client, []byte("request"))
		eventually(t, "a second one is dialled", func() bool { return f.dialsUnderWay() == 2 })
		f.wantMetric("bytes_total", 0)

		nettest.Unmute(t, slow.tcp)
		wantBytes(t, f.accept(slow), []byte("request"))
		wantEqual(t, "dials under way", 0, f.dialsUnderWay())
	})
}

func (f *fixture) dialsUnderWay() int {
	dials := 0
	for _, s := range kernelSockets(f.t) {
		if s.state == unix.BPF_TCP_SYN_SENT && !s.isProbe {
			dials++
		}
	}
	return dials
}

func TestWaitingClientGetsAnEndpointThatArrivesMeanwhile(t *testing.T) {
	f := start(t, func(s *settings) { s.Dial.ParallelDelay, s.Dial.Timeout = 5*time.Millisecond, never })
	service := f.service()
	client := f.dial(f.set(service, f.silentPod(), f.silentPod()))
	eventuallyEqual(t, "dials under way", 2, f.dialsUnderWay)
	f.set(service, f.pod("new"))
	name, err := readGreeting(client)
	check(t, err)
	wantEqual(t, "answer", "new", name)
}

func TestStickyClientFailsOverAndStays(t *testing.T) {
	f := start(t)
	pods := map[string]pod{"a": f.pod("a"), "b": f.pod("b"), "c": f.pod("c")}
	addr := f.set(f.service(sticky), pods["a"], pods["b"], pods["c"])
	pods[f.onlyAnswer(addr)].crash()
	second := f.onlyAnswer(addr)
	nettest.Mute(t, pods[second].tcp)
	waiting := f.dial(addr)
	eventuallyEqual(t, "dials under way", 1, f.dialsUnderWay)
	f.advance(3 * time.Second)
	third, err := readGreeting(waiting)
	check(t, err)
	nettest.Unmute(t, pods[second].tcp)
	f.advance(time.Minute)
	wantEqual(t, "once the second answers again", third, f.onlyAnswer(addr))
	f.wantMetric("dial_failures_total reason=timeout", 1)
}

func TestStickyClientWaitsOutALostSYN(t *testing.T) {
	alone(t, func() {
		f := start(t)
		pods := map[string]pod{"a": f.pod("a"), "b": f.pod("b")}
		addr := f.set(f.service(sticky), pods["a"], pods["b"])
		own := f.onlyAnswer(addr)
		nettest.Mute(t, pods[own].tcp)
		waiting := f.dial(addr)
		eventuallyEqual(t, "dials under way", 1, f.dialsUnderWay)
		f.advance(500 * time.Millisecond)
		nettest.Unmute(t, pods[own].tcp)
		name, err := readGreeting(waiting)
		check(t, err)
		wantEqual(t, "answers then and later", []string{own, own}, []string{name, f.onlyAnswer(addr)})
		f.wantMetric("dial_failures_total", 0)
	})
}

func TestRecoveredEndpointGetsItsShareAgain(t *testing.T) {
	f := start(t, withoutParallelDials)
	a := f.refusingPod()
	addr := f.setUnprobed(f.service(), f.pod("b"), a)
	wantEqual(t, "answers", tally{"b": 2}, f.survey(addr, 2))
	f.run("a", a)
	f.advance(time.Second)
	wantEqual(t, "answers", tally{"a": 5, "b": 5}, f.survey(addr, 10))
}

// A pod on the host's network that is down leaves its port free, and the kernel
// may pick that very port as the source of a dial to it.
func TestDialThatReachesItselfIsNoEndpoint(t *testing.T) {
	f := start(t, withUDP, withoutParallelDials)
	down := f.pod("a")
	addr := f.set(f.service(overBoth), down)
	f.awaitProbes()
	down.crash()
	resume := f.pause()
	client, udpClient := f.dial(addr), f.dialUDP(addr)
	send(t, client, []byte("request"))
	send(t, udpClient, []byte("request"))
	sysctl(t, "net.ipv4.ip_local_port_range", fmt.Sprint(down.addr.Port(), down.addr.Port()))
	resume()

	wantEnd(t, client, unix.ECONNRESET)
	f.wantMetric("dial_failures_total protocol=UDP reason=refused", 1)
	f.wantMetric("bytes_total", 0)
	// The pod can have its port back, whenever no probe has it.
	stopNow(f.proxy)
	f.open(down)
}
