package redirect

import (
	"context"
	"net/netip"
	"testing"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// waiting has these ports as a successor does.
func waiting(ports ...localhostproxy.Port) (unbound []localhostproxy.Port) {
	for _, p := range ports {
		unbound = append(unbound, in(localhostproxy.BindFailed, p))
	}
	return unbound
}

func (n *node) predecessorsRoutes(ports ...localhostproxy.Port) []byte {
	old := startNode(n.t)
	old.answerWith(relayAnswers, nil)
	old.sync(ports...)
	return old.Routes()
}

func TestRoutesAreWrittenAsTheHandOverDescribesThem(t *testing.T) {
	onNode(t, func(n *node) {
		const want = `[{"socket":"127.0.0.1:30080","clusterIP":"10.96.0.1:80","sources":{"address":"192.0.2.1","firstPort":32768,"lastPort":60999}}]`
		if got := string(n.predecessorsRoutes(web)); got != want {
			n.t.Errorf("the routes are %s", got)
		}
	})
}

func TestSuccessorRedirectsWhatItAgreesWithBeforeItsOwnChecks(t *testing.T) {
	onNode(t, func(n *node) {
		moved, unchecked := port(shop.Address.Port(), "10.96.0.9:80"), port(30082, "10.96.0.3:80")
		n.sync(waiting(web, moved, unchecked)...)
		settle := n.Inherit(n.predecessorsRoutes(web, shop, port(30083, "10.96.0.4:80")))
		n.wantRoutes("during the transfer", web)
		n.sync(waiting(web, moved, unchecked)...)
		n.wantRoutes("after a sync during the transfer", web)

		n.do(func() { n.ports = []localhostproxy.Port{web, moved, unchecked} })
		settle()
		n.wantRoutes("after the transfer", web)
		if got := n.routeOf(web).Sources; got != nodePorts {
			n.t.Errorf("the hook watches %v", got)
		}
	})
}

func TestFailedHandOverLeavesNoRoute(t *testing.T) {
	onNode(t, func(n *node) {
		n.sync(waiting(web)...)
		n.Inherit(n.predecessorsRoutes(web))()
		n.wantRoutes("without the port")
		n.Inherit([]byte("[{"))
		n.wantRoutes("after routes that cannot be read")
	})
}

func TestPredecessorLeavesOutAPortThatItsLastSyncMoved(t *testing.T) {
	onNode(t, func(n *node) {
		n.answerWith(relayAnswers, nil)
		n.sync(web)
		n.do(func() { n.ports = nil })
		if routes := n.Routes(); routes != nil {
			n.t.Errorf("the routes are %s", routes)
		}
	})
}

func TestInheritedRoutesGoIfOurHookTurnsOutToRunTooLate(t *testing.T) {
	for name, checkedFirst := range map[string]bool{"before the hand-over": true, "after it": false} {
		t.Run(name, func(t *testing.T) {
			onNode(t, func(n *node) {
				// Only web's check ever ends.
				ended := make(chan struct{})
				n.do(func() {
					n.answer = func(ctx context.Context, clusterIP netip.AddrPort) finding {
						if clusterIP == web.ClusterIP {
							<-ended
						} else {
							<-ctx.Done()
						}
						return finding{failure: errEarlierHook, relayAnswers: true}
					}
				})
				n.sync(web, shop)
				if !checkedFirst {
					n.Inherit(n.predecessorsRoutes(web, shop))()
					n.wantRoutes("until then", web, shop)
				}
				n.do(func() { close(ended) })
				if checkedFirst {
					n.Inherit(n.predecessorsRoutes(web, shop))()
				}
				n.wantRoutes("once that is known")
			})
		})
	}
}
