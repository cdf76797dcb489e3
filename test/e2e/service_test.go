//go:build linux

package e2e

import (
	"context"
	"net/netip"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

func serviceSpecs(f *fixture) {
	It("leads each of several ports to its own named target", func(ctx context.Context) {
		labels := map[string]string{"app": uniqueName("app")}
		pod := f.addBackend(ctx, f.remote, labelled(labels), func(config *cluster.PodConfig) {
			config.Ports = []v1.ContainerPort{{Name: "web", ContainerPort: backendPort}, {Name: "admin", ContainerPort: 9090}}
		})
		answerAs(pod.Host, ":9090", "admin")
		s := f.addService(ctx, selecting(labels), func(s *v1.Service) {
			s.Spec.Ports[0].TargetPort = intstr.FromString("web")
			s.Spec.Ports = append(s.Spec.Ports, v1.ServicePort{Name: "second", Port: 81, TargetPort: intstr.FromString("admin"), NodePort: uniqueNodePort()})
		})
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		Eventually(f.asking(ctx, "tcp", netip.AddrPortFrom(s.addr().Addr(), uint16(s.Spec.Ports[1].NodePort)))).Should(Equal("admin"))
	})

	It("follows a Service from NodePort to LoadBalancer to ClusterIP and back", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		addr := s.addr()
		f.expectAnswer(ctx, "tcp", pod, addr)

		s.update(ctx, func(s *v1.Service) { s.Spec.Type = v1.ServiceTypeLoadBalancer })
		f.expectPool(ctx, "tcp", addr, pod)

		s.update(ctx, func(s *v1.Service) { s.Spec.Type = v1.ServiceTypeClusterIP })
		f.expectReleased(ctx, addr)

		s.update(ctx, func(s *v1.Service) {
			s.Spec.Type, s.Spec.Ports[0].NodePort = v1.ServiceTypeNodePort, int32(addr.Port())
		})
		f.expectAnswer(ctx, "tcp", pod, addr)
	})

	It("follows a change of NodePort, and lets the old one go", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		old := s.addr()
		f.expectAnswer(ctx, "tcp", pod, old)
		s.update(ctx, atNodePort(uniqueNodePort()))
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		f.expectReleased(ctx, old)
	})

	It("leads a NodePort that has moved to its new Service only", func(ctx context.Context) {
		before, after := f.addBackend(ctx, f.remote), f.addBackend(ctx, f.remote)
		old, fresh := f.addServiceFor(ctx, before, sticky(3600)), f.addServiceFor(ctx, after)
		f.expectAnswer(ctx, "tcp", before, old.addr())
		port := old.nodePort()
		old.update(ctx, atNodePort(uniqueNodePort()))
		fresh.update(ctx, atNodePort(port))
		f.awaitPool(ctx, "tcp", fresh.addr(), after)
	})

	It("is not upset by slices with no port, with names for addresses, or with no Service", func(ctx context.Context) {
		pod, stray := f.addBackend(ctx, f.remote), f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		for name, spoil := range map[string]func(*discoveryv1.EndpointSlice){
			"no-ports":  func(slice *discoveryv1.EndpointSlice) { slice.Ports = nil },
			"no-number": func(slice *discoveryv1.EndpointSlice) { slice.Ports[0].Port = nil },
			"no-label":  func(slice *discoveryv1.EndpointSlice) { slice.Labels = nil },
			"orphan":    func(slice *discoveryv1.EndpointSlice) { slice.Labels[discoveryv1.LabelServiceName] = "absent" },
			"fqdn": func(slice *discoveryv1.EndpointSlice) {
				slice.AddressType, slice.Endpoints[0].Addresses = discoveryv1.AddressTypeFQDN, []string{"pod.example.test"}
			},
		} {
			slice := s.newSlice(name, v1.IPv4Protocol, stray.endpoint())
			spoil(slice)
			must(endpointSlices().Create(ctx, slice, metav1.CreateOptions{}))
			// This runs before the Service's own clean-up.
			DeferCleanup(endpointSlices().Delete, slice.Name, metav1.DeleteOptions{})
		}
		f.expectPool(ctx, "tcp", s.addr(), pod)
	})
}

// expectReleased waits until a TCP address refuses, and is free for others.
func (f *fixture) expectReleased(ctx context.Context, addr netip.AddrPort) {
	GinkgoHelper()
	f.expectRefused(ctx, "tcp", addr)
	Eventually(f.bindError).WithArguments(addr).Should(Succeed())
}

// bindError tells why another program could not listen at a TCP address now.
func (f *fixture) bindError(addr netip.AddrPort) error {
	listener, err := f.local.Listen("tcp", addr.String())
	if err != nil {
		return err
	}
	return listener.Close()
}
