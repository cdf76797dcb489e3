package redirect

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const relayAnswers, relayRejected = true, false

func TestPortIsRedirectedOnlyOnceItsCheckIsAnswered(t *testing.T) {
	onNode(t, func(n *node) {
		n.answerWith(relayAnswers, unix.ETIMEDOUT)
		n.sync(web)
		time.Sleep(time.Minute)
		n.wantRoutes("while checks fail")
		n.wantWhyNot(web, unix.ETIMEDOUT.Error())

		n.answerWith(relayAnswers, nil)
		time.Sleep(slowestRetry)
		n.wantRoutes("after an answer", web)
		if why := n.WhyNot(web); why != "" || !n.Redirects(web.Socket) {
			n.t.Errorf("it is not redirected: %s", why)
		}
		n.Close()
		n.wantRoutes("after Close")
	})
}

func TestPortsThatDoNotServeTCPOnLoopbackAreNeitherCheckedNorRedirected(t *testing.T) {
	udp, published, otherPods := web, web, web
	udp.Protocol = v1.ProtocolUDP
	published.Address = netip.MustParseAddrPort("192.0.2.1:80")
	otherPods.ClusterIP = netip.AddrPort{}
	for name, p := range map[string]localhostproxy.Port{
		"UDP": udp, "at a node's address": published, "a cluster IP with other pods": otherPods,
		"failing endpoints": in(localhostproxy.EndpointsFailing, web), "no endpoints": in(localhostproxy.NoEndpoints, web),
	} {
		t.Run(name, func(t *testing.T) {
			onNode(t, func(n *node) {
				n.answerWith(relayAnswers, nil)
				n.sync(web)
				n.wantRoutes("at first", web)
				n.sync(p)
				n.wantRoutes("after the change")
				time.Sleep(time.Hour)
				if checks := n.count(&n.checks); checks != 1 {
					n.t.Errorf("there were %d checks, not just the first", checks)
				}
			})
		})
	}
}

func TestPortThatAnotherProcessHoldsIsRedirectedAsSoonAsItIsOurs(t *testing.T) {
	onNode(t, func(n *node) {
		n.answerWith(relayAnswers, nil)
		n.sync(in(localhostproxy.BindFailed, web))
		n.wantRoutes("while it is held")
		n.answerWith(relayAnswers, unix.ETIMEDOUT)
		n.sync(web)
		n.wantRoutes("once it is ours", web)
	})
}

func TestMovedPortLeavesItsRouteAndTheOldCheckBehind(t *testing.T) {
	onNode(t, func(n *node) {
		n.answerWith(relayAnswers, nil)
		n.sync(web)
		// The old Service's next check passes, but only when the port has moved.
		n.do(func() {
			n.answer = func(ctx context.Context, _ netip.AddrPort) finding {
				<-ctx.Done()
				return finding{}
			}
		})
		time.Sleep(recheck)
		n.wantRoutes("before the move", web)
		moved := port(web.Address.Port(), "10.96.0.9:80")
		n.sync(moved)
		n.wantRoutes("after the move")
		n.wantWhyNot(moved, "10.96.0.9:80 has not been checked yet")
		if checks := n.count(&n.checks); checks != 3 {
			n.t.Errorf("there were %d checks, so the new Service's waits for the old one's", checks)
		}
	})
}

func TestPortWithOneBadPodOfTwoTakesTheWayThatServesMoreClients(t *testing.T) {
	for relay, want := range map[bool][]localhostproxy.Port{relayAnswers: nil, relayRejected: {web}} {
		onNode(t, func(n *node) {
			n.answerWith(relay, nil)
			n.sync(web)
			n.answerWith(relay, unix.ECONNREFUSED, nil)
			time.Sleep(recheck)
			for range 1000 {
				n.wantRoutes("while one pod refuses", want...)
				time.Sleep(quickestRetry / 2)
			}
			n.answerWith(relay, nil)
			time.Sleep(slowestRetry + convincing*quickestRetry)
			n.wantRoutes("once both answer", web)
		})
	}
}

func TestPortWhoseChecksAllFailIsGivenUpAndDoubted(t *testing.T) {
	for relay, failures := range map[bool]int{relayAnswers: 1, relayRejected: convincing} {
		onNode(t, func(n *node) {
			n.answerWith(relay, nil)
			n.sync(web)
			n.answerWith(relay, unix.ETIMEDOUT)
			time.Sleep(recheck + convincing*quickestRetry)
			n.wantRoutes("after the checks")
			if doubted := n.count(&n.doubted); doubted != failures {
				n.t.Errorf("the port was doubted %d times, not %d", doubted, failures)
			}
		})
	}
}

func TestCheckThatCannotBeMadeChangesNothing(t *testing.T) {
	onNode(t, func(n *node) {
		n.answerWith(relayAnswers, nil)
		n.sync(web)
		n.do(func() {
			n.answer = func(context.Context, netip.AddrPort) finding { return finding{unknown: true, failure: unix.EMFILE} }
		})
		time.Sleep(time.Minute)
		n.wantRoutes("without descriptors", web)
		n.answerWith(relayAnswers, unix.ETIMEDOUT)
		time.Sleep(slowestRetry)
		n.wantRoutes("once checks are made again")
	})
}

func TestCrowdedClientsGoToTheRelayOnlyWhileItAnswers(t *testing.T) {
	onNode(t, func(n *node) {
		n.answerWith(relayAnswers, nil)
		n.sync(web)
		if got := n.routeOf(web).Sources; got != nodePorts {
			n.t.Errorf("the hook watches %v", got)
		}
		n.answerWith(relayRejected, nil)
		for before := n.count(&n.checks); n.count(&n.checks) == before; {
			time.Sleep(quickestRetry / 2)
		}
		if got := n.routeOf(web).Sources; got != nodePorts {
			n.t.Errorf("after one miss the hook watches %v", got)
		}
		time.Sleep(convincing * quickestRetry)
		n.wantRoutes("beside reject rules", web)
		if got := n.routeOf(web).Sources; got != (sources{}) {
			n.t.Errorf("beside reject rules the hook watches %v", got)
		}
	})
}

func TestChecksOfThousandsOfPortsStayFew(t *testing.T) {
	var ports []localhostproxy.Port
	for i := range uint16(2768) {
		ports = append(ports, port(30000+i, "10.96.0.1:80"))
	}
	for _, failure := range []error{nil, unix.ETIMEDOUT} {
		onNode(t, func(n *node) {
			n.answerWith(relayAnswers, failure)
			n.sync(ports...)
			time.Sleep(10 * time.Minute)
			before := n.count(&n.checks)
			time.Sleep(10 * time.Minute)
			if rate := (n.count(&n.checks) - before) / 600; rate < 10 || rate > 50 {
				n.t.Errorf("with the result %v, there are %d checks a second", failure, rate)
			}
		})
	}
}

func TestChangesOfStateAreReadInBatchesButASyncAtOnce(t *testing.T) {
	onNode(t, func(n *node) {
		const readTime = 5 * time.Millisecond
		n.answerWith(relayAnswers, nil)
		n.do(func() { n.readTime = readTime })
		n.sync(web)
		for range 2000 {
			time.Sleep(readTime)
			n.Changed()
		}
		if reads := n.count(&n.reads); reads < 20 || reads > 50 {
			n.t.Errorf("in 10 s the ports were read %d times", reads)
		}
		n.sync(shop)
		time.Sleep(2 * readTime)
		n.wantRoutes("just after a sync", shop)
		n.sync()
		time.Sleep(2 * readTime)
		n.wantRoutes("just after another")
	})
}

func TestProcessOutsideTheCgroupKeepsAPortFromCountingAsWhollyRedirected(t *testing.T) {
	onNode(t, func(n *node) {
		n.answerWith(relayAnswers, nil)
		n.sync(web)
		n.do(func() { n.outsider = netip.MustParseAddrPort("[::]:10250") })
		time.Sleep(outsiderInterval)
		n.wantRoutes("with an outsider", web)
		n.wantWhyNot(web, "[::]:10250 is outside --cgroup-root")

		n.do(func() { n.outsider = netip.AddrPort{} })
		time.Sleep(outsiderInterval)
		n.wantRoutes("without one", web)
		if gap := n.Gap(); gap != "" {
			n.t.Errorf("the gap stays: %s", gap)
		}
	})
}
