package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	farLink = "far"
	// farMTU is large, so that the time goes into waiting and not into copying packets.
	farMTU  = 65000
	farRuns = 3
)

var (
	roundTripTimes = []time.Duration{2 * time.Millisecond, 20 * time.Millisecond, 50 * time.Millisecond}

	onePush  = workload{"push1", "one push", load.Push, 1}
	farLoads = []workload{oneBulkStream, onePush}
)

// farEnd is the one that a delayed link leads to.
type farEnd struct {
	name string
	// setUp returns the two hosts of that link, each with its address.
	setUp func(context.Context, *rig) ([2]linkEnd, error)
	// forPeers is set if it works on paths other than the kernel's and ours.
	forPeers bool
}

type linkEnd struct {
	host *cluster.Host
	addr netip.Addr
	// route is what it reaches over the link.
	route string
}

var farEnds = []farEnd{{"a far pod", farPod, true}, {"a far client of a published port", farClient, false}}

func farPod(_ context.Context, r *rig) ([2]linkEnd, error) {
	pod := r.server.Addr()
	return [2]linkEnd{{r.node.Host, r.node.IPv4(), pod.String()}, {r.pod.Host, pod, "default"}}, nil
}

// farClient has another host ask at the node's address. On the kernel path that is the NodePort.
func farClient(ctx context.Context, r *rig) (ends [2]linkEnd, err error) {
	r.client, err = r.cluster.AddHost(ctx, "far-client", cluster.IPv4Only)
	if err != nil {
		return ends, err
	}
	r.target = netip.AddrPortFrom(r.node.IPv4(), r.target.Port())
	if r.role != limit {
		r.target = netip.AddrPortFrom(r.node.IPv4(), publishedPort)
		publish := fmt.Sprintf("--publish=%s=%s/%s:tcp", r.target, namespace, r.node.Name)
		_, err = startAddon(ctx, r.cluster, r.node, "--nodeport-addresses=", publish)
	}
	node, client := r.node.IPv4(), r.client.IPv4()
	ends = [2]linkEnd{{r.node.Host, node, client.String()}, {r.client, client, node.String()}}
	// The kernel path forwards the pod's own packets, so those must be as large as the link's.
	return ends, errors.Join(err, raiseMTUs(r.node.Host), raiseMTUs(r.pod.Host))
}

func raiseMTUs(h *cluster.Host) error {
	return h.Do(func() error {
		links, err := netlink.LinkList()
		for _, link := range links {
			if link.Type() == "veth" && (link.Attrs().Name != "eth0" || len(links) == 2) {
				err = errors.Join(err, netlink.LinkSetMTU(link, farMTU))
			}
		}
		return err
	})
}

// distance shows whether one stream gets the window that a long round trip needs.
func (b *bench) distance(ctx context.Context) error {
	rows := [][]string{{"far end", "round trip", "path", "download", "push"}}
	for _, end := range farEnds {
		for _, rtt := range roundTripTimes {
			var kernel [][]float64
			for _, p := range b.paths {
				ownBuild := p.role == lastRelease || p.role == otherBuild
				if p.role != limit && p.role != subject && (!ownBuild || !end.forPeers) {
					continue
				}
				rates, err := b.measureFromAfar(ctx, p, end, rtt)
				if err != nil {
					return fmt.Errorf("path %s to %s at %s: %w", p, end.name, rtt, err)
				}
				row := []string{end.name, rtt.String(), p.name}
				for i, w := range farLoads {
					row = append(row, fmt.Sprintf("%.0f", median(rates[i])))
					if p.role == subject && kernel != nil {
						over := ratioOf(rates[i], kernel[i])
						b.report.judge(fmt.Sprintf("%s, %s, %s: 0.8x the kernel path", w.title, end.name, rtt), over.String(), over.value >= 0.8)
					}
				}
				if p.role == limit {
					kernel = rates
				}
				progress("%q", row)
				rows = append(rows, row)
			}
		}
	}
	b.report.table(fmt.Sprintf("## Distance\n\nOne stream, in MB/s, by the delay that is added to each round trip. Medians of %d runs.", farRuns), rows)
	return nil
}

// measureFromAfar returns the rates of each of farLoads.
func (b *bench) measureFromAfar(ctx context.Context, p path, end farEnd, rtt time.Duration) (rates [][]float64, err error) {
	r, err := b.startRig(ctx, p, 0)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, r.close(ctx)) }()
	ends, err := end.setUp(ctx, r)
	if err != nil {
		return nil, err
	}
	var devices [2]*os.File
	for i, end := range ends {
		devices[i], err = divert(ctx, end.host, end.addr.String(), end.route)
		if err != nil {
			return nil, err
		}
		defer func() { _ = devices[i].Close() }()
	}
	go delay(devices[0], devices[1], rtt/2)
	go delay(devices[1], devices[0], rtt/2)

	rates = make([][]float64, len(farLoads))
	for i, w := range farLoads {
		for range farRuns {
			result, err := r.measure(ctx, w, 2*time.Second)
			if err != nil || result.Failures > 0 {
				return nil, errors.Join(err, fmt.Errorf("load %s failed: %s", w, result.FirstFailure))
			}
			rates[i] = append(rates[i], result.Rate/1e6)
			time.Sleep(2 * rtt)
		}
	}
	return rates, nil
}

// divert returns a TUN device that gets a host's packets for a destination. Not every kernel has netem.
func divert(ctx context.Context, h *cluster.Host, source, destination string) (*os.File, error) {
	tun := &netlink.Tuntap{
		LinkAttrs: netlink.LinkAttrs{Name: farLink}, Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, NonPersist: true, Queues: 1,
	}
	if err := h.Do(func() error { return netlink.LinkAdd(tun) }); err != nil {
		return nil, fmt.Errorf("adding a TUN device: %w", err)
	}
	_, err := h.Run(ctx, "sh", "-ec", fmt.Sprintf("ip link set %[1]s mtu %[2]d txqueuelen 10000 up; ip address add %[3]s/32 dev %[1]s; ip route replace %[4]s dev %[1]s",
		farLink, farMTU, source, destination))
	return tun.Fds[0], err
}

// delay passes packets on after a time, until from is closed.
func delay(from, to *os.File, by time.Duration) {
	type packet struct {
		data []byte
		due  time.Time
	}
	inFlight := make(chan packet, 1<<16)
	defer close(inFlight)
	go func() {
		for p := range inFlight {
			time.Sleep(time.Until(p.due))
			_, _ = to.Write(p.data) // TCP notices a loss.
		}
	}()
	for buffer := make([]byte, farMTU); ; {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		inFlight <- packet{append([]byte(nil), buffer[:n]...), time.Now().Add(by)}
	}
}
