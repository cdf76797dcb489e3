//go:build linux

package e2e

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"strconv"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
)

// kernelSpecs are about what serving loopback leaves in the kernel.
func kernelSpecs(f *fixture) {
	It("needs no route_localnet", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, s.addr(), s.at(f.local.IPs[0]))
		Expect(f.local.Sysctl(routeLocalnet)).To(Equal("0"))
	})

	if f.mode == ipvs {
		It("has no IPVS virtual server on loopback", func(ctx context.Context) {
			pod := f.addBackend(ctx, f.remote)
			s := f.addServiceFor(ctx, pod)
			for i, loopback := range s.addrs() {
				primary := s.at(f.local.IPs[i])
				f.expectAnswer(ctx, "tcp", pod, primary, loopback)
				Expect(f.run(ctx, "cat", "/proc/net/ip_vs")).To(And(ContainSubstring(asInIPVS(primary)), Not(ContainSubstring(asInIPVS(loopback)))))
			}
		})
	}
}

func asInIPVS(addr netip.AddrPort) string {
	if addr.Addr().Is4() {
		return fmt.Sprintf("%X:%04X", addr.Addr().AsSlice(), addr.Port())
	}
	return fmt.Sprintf("[%s]:%04X", addr.Addr().StringExpanded(), addr.Port())
}

// neighbourRuleSpecs are about what shares the node with the listeners.
func neighbourRuleSpecs(f *fixture) {
	It("obeys the operator's firewall", own, func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		// This is the kind of Service for which iptables mode has a rule of ours.
		s := f.addServiceFor(ctx, pod, externalLocal)
		f.expectAnswer(ctx, "tcp", pod, s.at(f.local.IPv4()), s.addr())

		rule := []string{"INPUT", "-p", "tcp", "--dport", strconv.Itoa(int(s.nodePort())), "-j", "REJECT", "--reject-with", "tcp-reset"}
		f.run(ctx, "iptables", append([]string{"-w", "-A"}, rule...)...)
		Expect(f.failing(ctx, "tcp", s.addr())()).To(beRefused())
		f.run(ctx, "iptables", append([]string{"-w", "-D"}, rule...)...)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
	})

	It("leaves a health-check NodePort to the health server", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.local)
		s := f.addServiceFor(ctx, pod, withHealthCheck)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		neighbour := f.addNeighbour(ctx)
		check := func() (page, error) { return getPage(ctx, neighbour, s.healthCheckURL(f.local.IPv4())) }
		Eventually(check).Should(And(HaveField("Status", http.StatusOK), HaveField("Body", ContainSubstring(s.Name))))
		s.setEndpoints(ctx)
		Eventually(check).Should(HaveField("Status", http.StatusServiceUnavailable))
	})
}

func withHealthCheck(s *v1.Service) {
	externalLocal(s)
	s.Spec.Type, s.Spec.HealthCheckNodePort = v1.ServiceTypeLoadBalancer, uniqueNodePort()
}

func (s *service) healthCheckURL(addr netip.Addr) string {
	return "http://" + netip.AddrPortFrom(addr, uint16(s.Spec.HealthCheckNodePort)).String()
}
