package localhostproxy

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"weak"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

// modelService is what the property test knows of a Service, without the help
// of the code under test.
type modelService struct {
	nodePort                     uint16
	protocols                    []v1.Protocol
	exposed, hasIPv4             bool
	externalLocal, internalLocal bool
	pods                         []modelPod
}

type modelPod struct {
	name                      string
	local, ready, terminating bool
}

// pool returns the names of the pods that may answer.
func (m modelService) pool() []string {
	var tiers [4][]string
	for _, p := range m.pods {
		if m.externalLocal && m.internalLocal && !p.local {
			continue
		}
		tier := slices.Index([]bool{p.ready && p.local && m.externalLocal, p.ready, p.terminating, true}, true)
		tiers[tier] = append(tiers[tier], p.name)
	}
	for _, names := range tiers[:3] {
		if len(names) > 0 {
			return names
		}
	}
	return nil
}

func (m modelService) objects(name string, pods map[string]pod) (*v1.Service, []pod) {
	service := newService(name, m.nodePort, over(m.protocols...))
	for i, edit := range []edit{clusterIPOnly, ipv6Only, externalLocal, internalLocal} {
		if []bool{!m.exposed, !m.hasIPv4, m.externalLocal, m.internalLocal}[i] {
			edit(&service.Spec)
		}
	}
	var endpoints []pod
	for _, state := range m.pods {
		p := pods[state.name]
		if state.local {
			p = p.local()
		}
		if state.terminating {
			p = p.terminating()
		} else if !state.ready {
			p = p.unready()
		}
		endpoints = append(endpoints, p)
	}
	return service, endpoints
}

func randomPods(random *rand.Rand) []modelPod {
	var pods []modelPod
	for _, name := range []string{"a", "b", "c"} {
		if state := random.IntN(6); state < 4 {
			pods = append(pods, modelPod{name: name, local: random.IntN(2) == 0, ready: state < 2, terminating: state == 2})
		}
	}
	return pods
}

func randomService(random *rand.Rand, nodePort uint16) modelService {
	protocols := []v1.Protocol{v1.ProtocolTCP, v1.ProtocolUDP, v1.ProtocolSCTP}
	random.Shuffle(len(protocols), func(i, j int) { protocols[i], protocols[j] = protocols[j], protocols[i] })
	return modelService{
		nodePort: nodePort, protocols: protocols[:1+random.IntN(3)],
		exposed: random.IntN(6) > 0, hasIPv4: random.IntN(6) > 0,
		externalLocal: random.IntN(2) == 0, internalLocal: random.IntN(2) == 0,
		pods: randomPods(random),
	}
}

func TestSocketsMatchTheClusterAfterAnyChanges(t *testing.T) {
	for seed := range uint64(6) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			f := start(t, func(s *settings) {
				s.Addresses = parseAddrs("127.0.0.1 127.0.0.2")
				s.Config.UDP = seed > 0
			})
			f.namesChanges = seed >= 4
			pods := map[string]pod{"a": f.pod("a"), "b": f.pod("b"), "c": f.pod("c")}
			ports := []uint16{nextNodePort(), nextNodePort(), nextNodePort(), nextNodePort(), nextNodePort()}
			model := map[string]modelService{}

			for step := range 50 {
				// Several changes to a sync let a port change hands unseen.
				for range random.IntN(5) {
					name := fmt.Sprint("service-", random.IntN(len(ports)))
					m, exists := model[name]
					delete(model, name)
					switch action := random.IntN(5); {
					case exists && action == 0:
						f.delete(newService(name, 0))
						continue
					case exists && action < 3:
						m.pods = randomPods(random)
					default:
						free := slices.Clone(ports)
						for _, other := range model {
							free = slices.DeleteFunc(free, func(port uint16) bool { return port == other.nodePort })
						}
						m = randomService(random, free[random.IntN(len(free))])
					}
					model[name] = m
					service, endpoints := m.objects(name, pods)
					f.put(service, endpoints...)
				}
				f.sync()
				f.wantModel(fmt.Sprint("step ", step), model, random)
			}
		})
	}
}

func (f *fixture) wantModel(step string, model map[string]modelService, random *rand.Rand) {
	want := map[Socket]bool{}
	for _, name := range slices.Sorted(maps.Keys(model)) {
		m := model[name]
		for _, protocol := range m.protocols {
			if !m.exposed || !m.hasIPv4 || protocol == v1.ProtocolSCTP || protocol == v1.ProtocolUDP && !f.config.UDP {
				continue
			}
			for _, addr := range f.config.Addresses {
				s := Socket{netip.AddrPortFrom(addr, m.nodePort), protocol}
				if want[s] = len(m.pool()) > 0; !want[s] || random.IntN(4) > 0 {
					continue
				}
				var answer string
				if protocol == v1.ProtocolUDP {
					// The flow is left open for later changes and the shutdown to find.
					client := f.dialUDP(s.Address)
					answer = f.whoUDP(client)
				} else {
					answer = f.who(s.Address)
				}
				if !slices.Contains(m.pool(), answer) {
					f.t.Fatalf("%s: %s answered at %s, want one of %v", step, answer, s, m.pool())
				}
			}
		}
	}
	f.wantMetric("active_connections protocol=TCP", 0)
	wantEqual(f.t, step+": sockets, and whether they serve", want, boundPorts(f.t))
	wantEqual(f.t, step+": Sockets", len(want), len(f.proxy.Sockets()))
}

func TestUnchangedSyncTouchesNoSocket(t *testing.T) {
	withBothSyncs(t, testUnchangedSyncTouchesNoSocket, withUDP)
}

func testUnchangedSyncTouchesNoSocket(t *testing.T, f *fixture) {
	service, a := f.service(overBoth), f.pod("a")
	f.topologyLabels[v1.LabelTopologyZone] = "east"
	f.put(f.service(over(v1.ProtocolSCTP)), a)
	f.set(service, a)
	f.awaitProbes()
	before := descriptors(t)

	// Every socket belongs to the data path, so a Sync that got to one would hang.
	resume := f.pause()
	f.put(service, a)
	f.put(f.service(clusterIPOnly), a)
	nettest.Await(t, "the sync", f.background(f.sync))
	resume()

	f.put(service, a, f.refusingPod())
	f.sync()
	wantEqual(t, "descriptors after a change of endpoints", before, descriptors(t))
}

func TestSyncLooksFurtherThanItsNamesOnlyWhenItMust(t *testing.T) {
	f := start(t)
	service, east, west := f.service(), f.pod("east"), f.pod("west")
	syncNothing := func() {
		f.flush()
		f.proxy.Sync(f.services, f.endpoints, f.topologyLabels, nil)
	}
	f.put(service, east)
	syncNothing()
	wantEqual(t, "answer after the first sync", "east", f.who(f.addr(service)))

	f.put(service, west)
	syncNothing()
	wantEqual(t, "answer after a change that was not named", "east", f.who(f.addr(service)))

	f.topologyLabels[v1.LabelTopologyZone] = "west"
	syncNothing()
	wantEqual(t, "answer after a change of topology", "west", f.who(f.addr(service)))
}

func TestCallerMayReuseItsMaps(t *testing.T) {
	f := start(t)
	service, other := f.service(), f.service()
	name, otherName := portName(service, v1.ProtocolTCP), portName(other, v1.ProtocolTCP)
	f.put(other, f.pod("b"))
	addr := f.set(service, f.pod("a"))

	f.endpoints[name][0] = f.endpoints[otherName][0]
	wantEqual(t, "answer before the edit is synced", "a", f.who(addr))
	f.sync()
	wantEqual(t, "answer after it", "b", f.who(addr))

	slice := weak.Make(&f.endpoints[name][0])
	clear(f.services)
	clear(f.endpoints)
	eventually(t, "the caller's slice is collected", func() bool {
		runtime.GC()
		return slice.Value() == nil
	})
	wantEqual(t, "answer after the maps are emptied", "b", f.who(addr))
}

func BenchmarkSync(b *testing.B) {
	nettest.RequireNamespace(b)
	for _, size := range []struct{ nodePorts, services int }{{277, 1000}, {2768, 10000}} {
		b.Run(fmt.Sprintf("nodeports=%d/services=%d", size.nodePorts, size.services), func(b *testing.B) {
			c := newCluster(v1.IPv4Protocol)
			// Nothing dials these, so nothing has to listen there.
			pods := make([]pod, 11)
			for i := range pods {
				pods[i].addr = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 2, 0, byte(i + 1)}), 8080)
			}
			for i := range size.services {
				service := newService(fmt.Sprint("web-", i), uint16(30000+i))
				if i >= size.nodePorts {
					clusterIPOnly(&service.Spec)
				}
				c.put(service, pods[:10]...)
			}
			c.flush()
			p, err := New(klog.NewContext(context.Background(), klog.Logger{}), Config{Family: v1.IPv4Protocol, Addresses: parseAddrs("127.0.0.1")})
			check(b, err)
			defer stopNow(p)
			p.syncWhole(c)
			wantEqual(b, "bound sockets", size.nodePorts, len(p.Sockets()))

			b.Run("unchanged", func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					p.syncWhole(c)
				}
			})
			b.Run("one-slice", func(b *testing.B) {
				b.ReportAllocs()
				for first := 1; b.Loop(); first = 1 - first {
					b.StopTimer()
					c.put(c.stored["web-0"], pods[first:first+10]...)
					c.flush()
					b.StartTimer()
					p.syncWhole(c)
				}
			})
		})
	}
}
