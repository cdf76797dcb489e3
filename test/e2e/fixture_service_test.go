//go:build linux

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// lastNodePort counts up from above the fixed ports of examples and of the
// registry, and stays below the ephemeral ones.
var lastNodePort int32 = 32000

func uniqueNodePort() int32 {
	if lastNodePort++; lastNodePort > 32767 {
		// The Services that had the first ones are long gone.
		lastNodePort = 32001
	}
	return lastNodePort
}

func services() corev1.ServiceInterface {
	return testCluster.Client.CoreV1().Services(metav1.NamespaceDefault)
}

func endpointSlices() discoveryclient.EndpointSliceInterface {
	return testCluster.Client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault)
}

// service is a Service in the default namespace, as last written.
type service struct {
	*v1.Service
	fixture *fixture
	// slices names its hand-written EndpointSlices.
	slices  map[string]bool
	deleted bool
}

// addService creates a NodePort Service in the nodes' families, with one TCP
// port that leads to backendPort and no selector, after the edits. It is
// deleted after the spec.
func (f *fixture) addService(ctx context.Context, edits ...func(*v1.Service)) *service {
	GinkgoHelper()
	object := &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: uniqueName("service")},
		Spec: v1.ServiceSpec{
			Type: v1.ServiceTypeNodePort,
			Ports: []v1.ServicePort{{
				Name: "tcp", Protocol: v1.ProtocolTCP, Port: 80, TargetPort: intstr.FromInt32(backendPort), NodePort: uniqueNodePort(),
			}},
		},
	}
	inStack(f.stack)(object)
	for _, edit := range edits {
		edit(object)
	}
	s := &service{Service: must(services().Create(ctx, object, metav1.CreateOptions{})), fixture: f, slices: map[string]bool{}}
	DeferCleanup(s.delete)
	return s
}

// addServiceFor creates a Service with one ready endpoint. It does not wait for loopback.
func (f *fixture) addServiceFor(ctx context.Context, b *backend, edits ...func(*v1.Service)) *service {
	GinkgoHelper()
	s := f.addService(ctx, edits...)
	s.setEndpoints(ctx, b.endpoint())
	return s
}

// addPorts makes Services with so many NodePorts in all, from the first one up, that lead to one pod.
// It returns each port's loopback address in each family of the stack.
func (f *fixture) addPorts(ctx context.Context, pod *backend, stack cluster.Stack, first, count int) (addrs []netip.AddrPort) {
	GinkgoHelper()
	var numbers []int32
	for i := range count {
		numbers = append(numbers, int32(first+i))
	}
	for some := range slices.Chunk(numbers, 100) {
		s := f.addServiceFor(ctx, pod, inStack(stack), withNodePorts(some))
		for _, loopback := range s.addrs() {
			for _, number := range some {
				addrs = append(addrs, netip.AddrPortFrom(loopback.Addr(), uint16(number)))
			}
		}
	}
	return addrs
}

// withNodePorts replaces a Service's ports by one like its first for each number.
func withNodePorts(numbers []int32) func(*v1.Service) {
	return func(s *v1.Service) {
		like := s.Spec.Ports[0]
		s.Spec.Ports = nil
		for _, number := range numbers {
			like.Name, like.Port, like.NodePort = fmt.Sprint("port-", number), number, number
			s.Spec.Ports = append(s.Spec.Ports, like)
		}
	}
}

func inStack(stack cluster.Stack) func(*v1.Service) {
	return func(s *v1.Service) {
		s.Spec.IPFamilyPolicy, s.Spec.IPFamilies = ptr.To(v1.IPFamilyPolicySingleStack), []v1.IPFamily{v1.IPFamily(stack)}
		if stack == cluster.DualStack {
			s.Spec.IPFamilyPolicy, s.Spec.IPFamilies = ptr.To(v1.IPFamilyPolicyRequireDualStack), []v1.IPFamily{v1.IPv4Protocol, v1.IPv6Protocol}
		}
	}
}

// alsoOver adds a port with the first one's numbers and another protocol.
func alsoOver(protocol v1.Protocol) func(*v1.Service) {
	return func(s *v1.Service) {
		port := s.Spec.Ports[0]
		port.Name, port.Protocol = strings.ToLower(string(protocol)), protocol
		s.Spec.Ports = append(s.Spec.Ports, port)
	}
}

func atNodePort(port int32) func(*v1.Service) {
	return func(s *v1.Service) { s.Spec.Ports[0].NodePort = port }
}

// selecting leaves the Service's slices to the EndpointSlice controller.
func selecting(labels map[string]string) func(*v1.Service) {
	return func(s *v1.Service) { s.Spec.Selector = labels }
}

func externalLocal(s *v1.Service) {
	s.Spec.ExternalTrafficPolicy = v1.ServiceExternalTrafficPolicyLocal
}

func internalLocal(s *v1.Service) {
	s.Spec.InternalTrafficPolicy = ptr.To(v1.ServiceInternalTrafficPolicyLocal)
}

func sticky(seconds int32) func(*v1.Service) {
	return func(s *v1.Service) {
		s.Spec.SessionAffinity = v1.ServiceAffinityClientIP
		s.Spec.SessionAffinityConfig = &v1.SessionAffinityConfig{ClientIP: &v1.ClientIPConfig{TimeoutSeconds: &seconds}}
	}
}

func (s *service) nodePort() int32 { return s.Spec.Ports[0].NodePort }

// at returns the first NodePort at an address.
func (s *service) at(addr netip.Addr) netip.AddrPort {
	return netip.AddrPortFrom(addr, uint16(s.nodePort()))
}

// addrs returns the first NodePort at the loopback of each of the Service's families.
func (s *service) addrs() []netip.AddrPort {
	var addrs []netip.AddrPort
	for _, family := range s.Spec.IPFamilies {
		addrs = append(addrs, s.at(map[v1.IPFamily]netip.Addr{v1.IPv4Protocol: loopback4, v1.IPv6Protocol: loopback6}[family]))
	}
	return addrs
}

// addr returns the first of addrs.
func (s *service) addr() netip.AddrPort { return s.addrs()[0] }

func (s *service) update(ctx context.Context, edit func(*v1.Service)) {
	GinkgoHelper()
	edit(s.Service)
	s.Service = must(services().Update(ctx, s.Service, metav1.UpdateOptions{}))
}

// delete removes the Service and all its slices. A second call does nothing.
func (s *service) delete(ctx context.Context) {
	GinkgoHelper()
	if s.deleted {
		return
	}
	s.deleted = true
	Expect(services().Delete(ctx, s.Name, metav1.DeleteOptions{})).To(Or(Succeed(), MatchError(apierrors.IsNotFound, "IsNotFound")))
	ofService := metav1.ListOptions{LabelSelector: discoveryv1.LabelServiceName + "=" + s.Name}
	Expect(endpointSlices().DeleteCollection(ctx, metav1.DeleteOptions{}, ofService)).To(Succeed())
}

// endpoint is an entry of a hand-written EndpointSlice, in each of its families.
type endpoint struct {
	ips []netip.Addr
	discoveryv1.Endpoint
}

func (e endpoint) unready() endpoint {
	e.Conditions = discoveryv1.EndpointConditions{Ready: ptr.To(false), Serving: ptr.To(false)}
	return e
}

func (e endpoint) terminating() endpoint {
	e.Conditions = discoveryv1.EndpointConditions{Ready: ptr.To(false), Serving: ptr.To(true), Terminating: ptr.To(true)}
	return e
}

func (e endpoint) forZone(zone string) endpoint {
	e.Hints = &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: zone}}}
	return e
}

// setEndpoints is setSlice for the Service's main slice.
func (s *service) setEndpoints(ctx context.Context, endpoints ...endpoint) {
	GinkgoHelper()
	s.setSlice(ctx, "main", endpoints...)
}

// setSlice writes one of the Service's slices in each family. It does not wait
// for the program that serves loopback.
func (s *service) setSlice(ctx context.Context, name string, endpoints ...endpoint) {
	GinkgoHelper()
	s.writeSlice(ctx, name, endpoints...)
	if f := s.fixture; f.rulesCoverLoopback {
		// Rules that lag could land at any later step, even after an answer.
		f.awaitMarker(ctx, f.atNodeIPs)
	}
}

func (s *service) writeSlice(ctx context.Context, name string, endpoints ...endpoint) {
	GinkgoHelper()
	for _, family := range s.Spec.IPFamilies {
		slice := s.newSlice(name, family, endpoints...)
		if s.slices[slice.Name] {
			must(endpointSlices().Update(ctx, slice, metav1.UpdateOptions{}))
		} else {
			must(endpointSlices().Create(ctx, slice, metav1.CreateOptions{}))
		}
		s.slices[slice.Name] = true
	}
}

func (s *service) newSlice(name string, family v1.IPFamily, endpoints ...endpoint) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Name:   strings.ToLower(s.Name + "-" + name + "-" + string(family)),
			Labels: map[string]string{discoveryv1.LabelServiceName: s.Name},
		},
		AddressType: discoveryv1.AddressType(family),
	}
	for _, port := range s.Spec.Ports {
		slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: &port.TargetPort.IntVal})
	}
	for _, e := range endpoints {
		for _, ip := range e.ips {
			if ip.Is4() == (family == v1.IPv4Protocol) {
				e.Addresses = []string{ip.String()}
				slice.Endpoints = append(slice.Endpoints, e.Endpoint)
			}
		}
	}
	return slice
}
