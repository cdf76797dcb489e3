package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	firstNodePort = 30000
	// self is this program, in any process that it starts.
	self = "/proc/self/exe"
)

// rig is a path on a node of its own, with the server's pod on that node.
type rig struct {
	path
	cluster            *cluster.Cluster
	node               *cluster.Node
	pod                *cluster.Pod
	target, server     netip.AddrPort
	maxFiles           int
	congestion, cgroup string
	widePorts          bool
	// client is where loads come from, if that is not the node. clientCPU, unless empty, is the one that they run on.
	client        *cluster.Host
	clientCPU     string
	serverProcess *cluster.Process
	// addonProcess is set on the paths that have the add-on.
	addonProcess *addonProcess
	// proxy carries the traffic. It is nil on the kernel path.
	proxy *cluster.Process
}

// startRig returns once traffic passes. Rigs that are open together need
// different slots.
func (b *bench) startRig(ctx context.Context, p path, slot int) (*rig, error) {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return nil, err
	}
	node, err := b.cluster.AddNode(ctx, cluster.NodeConfig{Name: fmt.Sprintf("bench-%d", slot), Stack: cluster.IPv4Only})
	if err != nil {
		return nil, err
	}
	r := &rig{path: p, cluster: b.cluster, node: node, congestion: b.congestion, cgroup: b.cgroup, target: loopback(firstNodePort + slot)}
	r.widePorts, r.maxFiles = b.widePorts, int(min(files.Max, 1<<16))
	for _, step := range []func(context.Context) error{r.widenPorts, r.startServer, r.publish, r.startProxy} {
		if err := step(ctx); err != nil {
			return nil, fmt.Errorf("setting up path %s: %w", p, err)
		}
	}
	return r, nil
}

func loopback(port int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), uint16(port))
}

// entrance is where clients of one kind connect.
func (r *rig) entrance(kind load.Kind) netip.AddrPort {
	if kind == load.Bulk && r.daemon != nil {
		return netip.AddrPortFrom(r.target.Addr().Next(), r.target.Port())
	}
	return r.target
}

// widenPorts keeps a run of short connections from measuring the search for a
// free port.
func (r *rig) widenPorts(context.Context) error {
	if !r.widePorts {
		return nil
	}
	return errors.Join(
		r.node.SetSysctl("net.ipv4.ip_local_port_range", "1024 65535"),
		r.node.SetSysctl("net.ipv4.ip_local_reserved_ports", "10249,10256,30000-30099"),
		r.node.SetSysctl("net.ipv4.tcp_tw_reuse", "1"))
}

func (r *rig) startServer(ctx context.Context) error {
	pod, err := r.node.AddPod(ctx, cluster.PodConfig{Name: r.node.Name + "-pod"})
	if err != nil {
		return err
	}
	if r.congestion != "" {
		const sysctl = "net.ipv4.tcp_congestion_control"
		if err := errors.Join(r.node.SetSysctl(sysctl, r.congestion), pod.SetSysctl(sysctl, r.congestion)); err != nil {
			return fmt.Errorf("-congestion must name one of net.ipv4.tcp_allowed_congestion_control: %w", err)
		}
	}
	r.pod, r.server = pod, netip.AddrPortFrom(pod.IPv4(), load.Port)
	server, err := pod.Start(cluster.Command{Path: self, Args: []string{serverRole}})
	if err != nil {
		return err
	}
	r.serverProcess = server
	return server.Await(ctx, func(ctx context.Context) error { return r.ping(ctx, r.server) })
}

func (r *rig) publish(ctx context.Context) error {
	service := newService(r.node.Name, int(r.target.Port()), v1.ProtocolTCP, v1.ProtocolUDP)
	return create(ctx, r.cluster, service, newSlice(service, r.node.Name, []netip.Addr{r.server.Addr()}))
}

func (r *rig) startProxy(ctx context.Context) error {
	k := r.kubeProxy
	k.MaxFiles = r.maxFiles
	// No rules sync may fall into another path's turn. nftables mode takes these flags too.
	k.Args = slices.Concat(k.Args, []string{"--iptables-min-sync-period=0", "--iptables-sync-period=1h", "--profiling"})
	process, err := r.node.StartKubeProxy(ctx, k)
	if err != nil {
		return err
	}
	if r.daemon != nil {
		if process, err = r.startDaemon(); err != nil {
			return err
		}
	}
	if r.role == shortcut {
		if r.addonProcess, err = startAddon(ctx, r.cluster, r.node, "--kernel-redirect", "--cgroup-root="+r.cgroup); err != nil {
			return err
		}
	} else if r.addon {
		if err := r.startOwnAddon(ctx); err != nil {
			return err
		}
	} else if r.role != limit {
		r.proxy = process
	}
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	return process.Await(ctx, func(ctx context.Context) error {
		return errors.Join(r.ping(ctx, r.target), r.ping(ctx, r.entrance(load.Bulk)), r.checkRedirected(ctx, r.target))
	})
}

// checkRedirected fails while the relay still carries a port of the redirect's path.
func (r *rig) checkRedirected(ctx context.Context, target netip.AddrPort) error {
	if r.role != shortcut {
		return nil
	}
	// Another rig's Service may be at fault.
	table, _ := r.node.Run(ctx, addonName, "status", r.addonProcess.socket)
	if !regexp.MustCompile(target.String() + " .*redirected").MatchString(table) {
		return fmt.Errorf("%s is not redirected:\n%s", target, table)
	}
	return nil
}

// A rig may have one other Service, at the next port.
func (r *rig) otherName() string { return r.node.Name + "-other" }
func (r *rig) otherTarget() netip.AddrPort {
	return netip.AddrPortFrom(r.target.Addr(), r.target.Port()+1)
}

// addOtherService returns once try has succeeded on the rig's path.
func (r *rig) addOtherService(ctx context.Context, pod netip.Addr, try func(context.Context, netip.AddrPort) error) error {
	service := newService(r.otherName(), int(r.otherTarget().Port()), v1.ProtocolTCP)
	if err := create(ctx, r.cluster, service, newSlice(service, r.node.Name, []netip.Addr{pod})); err != nil {
		return err
	}
	return wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, 30*time.Second, true, func(ctx context.Context) (bool, error) {
		return try(ctx, r.otherTarget()) == nil && r.checkRedirected(ctx, r.otherTarget()) == nil, nil
	})
}

func (r *rig) startDaemon() (*cluster.Process, error) {
	dir, err := os.MkdirTemp("", "daemon")
	if err != nil {
		return nil, err
	}
	command, err := r.daemon(daemonConfig{Listen: r.target, ListenBulk: r.entrance(load.Bulk), Server: r.server, Tuned: r.tuned, MaxFiles: r.maxFiles, Dir: dir})
	if err != nil {
		return nil, err
	}
	command.MaxFiles = r.maxFiles
	return r.node.Start(command)
}

// flushConntrack takes the node's entries out of a table that is the machine's,
// where they would slow or fail other paths' connections. Closing the node does
// that only some time later.
func (r *rig) flushConntrack() error {
	return r.node.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) })
}

func (r *rig) close(ctx context.Context) error {
	err := errors.Join(r.flushConntrack(), r.node.Close(), remove(ctx, r.cluster, r.node.Name))
	if r.client != nil {
		err = errors.Join(err, r.client.Close())
	}
	return err
}

// connect returns a connection that has made one round trip.
func (r *rig) connect(ctx context.Context, address netip.AddrPort) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	conn, err := r.node.Dial(ctx, "tcp", address.String())
	if err != nil {
		return nil, err
	}
	if err := load.Ping(conn); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func (r *rig) ping(ctx context.Context, address netip.AddrPort) error {
	conn, err := r.connect(ctx, address)
	if err != nil {
		return err
	}
	return conn.Close()
}

// measure runs a client.
func (r *rig) measure(ctx context.Context, w workload, duration time.Duration) (result load.Result, err error) {
	pids, err := processGroup(r.proxy)
	if err != nil {
		return result, err
	}
	job, err := json.Marshal(load.Job{Kind: w.kind, Clients: w.clients, Duration: duration, Target: r.entrance(w.kind), Server: r.server, Proxy: pids})
	if err != nil {
		return result, err
	}
	command := cluster.Command{Path: self, Args: []string{clientRole}, Stdin: string(job)}
	if r.clientCPU != "" {
		command.Path, command.Args = "taskset", []string{"-c", r.clientCPU, fmt.Sprintf("/proc/%d/exe", os.Getpid()), clientRole}
	}
	client, err := cmp.Or(r.client, r.node.Host).Start(command)
	if err != nil {
		return result, err
	}
	if status, err := client.Wait(ctx); err != nil || status != 0 {
		return result, errors.Join(fmt.Errorf("load %s on path %s: the client exited with status %d: %s", w, r, status, client.Log()), err)
	}
	err = json.Unmarshal([]byte(client.Log()), &result)
	return result, err
}
