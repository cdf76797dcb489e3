package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// compare asks two nodes that differ only in the gate for a pod on a third.
func compare(ctx context.Context, c *cluster.Cluster, mode string) error {
	say("Starting pod web on node-c")
	if err := startWeb(ctx, c, "node-c"); err != nil {
		return err
	}
	off, err := observe(ctx, c, "node-a", mode, false)
	if err != nil {
		return err
	}
	on, err := observe(ctx, c, "node-b", mode, true)
	if err != nil {
		return err
	}

	var text strings.Builder
	fmt.Fprintf(&text, "\n%s mode\tgate off (node-a)\tgate on (node-b)\n", mode)
	fmt.Fprintf(&text, "curl <node IP>:%d\t%s\t%s\n", nodePort, off.nodeIP, on.nodeIP)
	fmt.Fprintf(&text, "curl 127.0.0.1:%d\t%s\t%s\n", nodePort, off.loopback4, on.loopback4)
	fmt.Fprintf(&text, "curl [::1]:%d\t%s\t%s\n", nodePort, off.loopback6, on.loopback6)
	fmt.Fprintf(&text, "route_localnet\t%s\t%s\n\n", off.routeLocalnet, on.routeLocalnet)
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 4, ' ', 0)
	if _, err := fmt.Fprint(table, text.String()); err != nil {
		return err
	}
	if err := table.Flush(); err != nil {
		return err
	}

	hello := greeting("web")
	if on != (observation{nodeIP: hello, loopback4: hello, loopback6: hello, routeLocalnet: "0"}) {
		return errors.New("with the gate on, both loopbacks should answer and route_localnet should be 0")
	}
	say("The cluster ends with this program. To look around in one, run: make shell")
	return nil
}

func startWeb(ctx context.Context, c *cluster.Cluster, nodeName string) error {
	node, err := c.AddNode(ctx, cluster.NodeConfig{Name: nodeName})
	if err != nil {
		return err
	}
	pod, err := node.AddPod(ctx, cluster.PodConfig{Name: "web", Labels: map[string]string{"app": "web"}})
	if err != nil {
		return err
	}
	_, err = serveGreeting(pod, pod.Name, podPort)
	return err
}

// observation is one column of the table.
type observation struct{ nodeIP, loopback4, loopback6, routeLocalnet string }

func observe(ctx context.Context, c *cluster.Cluster, name, mode string, gateOn bool) (observation, error) {
	node, proxy, err := addProxiedNode(ctx, c, name, mode, fmt.Sprintf("%s=%t", gate, gateOn))
	if err != nil {
		return observation{}, err
	}
	if err := awaitWeb(ctx, node, proxy); err != nil {
		return observation{}, err
	}
	routeLocalnet, err := node.Sysctl("net.ipv4.conf.all.route_localnet")
	return observation{
		nodeIP:        curl(ctx, node, node.IPv4()),
		loopback4:     curl(ctx, node, netip.MustParseAddr("127.0.0.1")),
		loopback6:     curl(ctx, node, netip.IPv6Loopback()),
		routeLocalnet: routeLocalnet,
	}, err
}

// awaitWeb waits until kube-proxy knows of the pod in both families. Whatever
// fails on loopback after that is not a matter of timing.
func awaitWeb(ctx context.Context, node *cluster.Node, proxy *cluster.Process) error {
	return proxy.Await(ctx, func(ctx context.Context) error {
		for _, ip := range node.IPs {
			if answer := curl(ctx, node, ip); answer != greeting("web") {
				return fmt.Errorf("the NodePort on %s gives: %s", ip, answer)
			}
		}
		return nil
	})
}

// curl returns the NodePort's answer, or in a few words why there was none.
func curl(ctx context.Context, node *cluster.Node, ip netip.Addr) string {
	const refused, timedOut = 7, 28
	p, err := node.Start(cluster.Command{Path: "curl", Args: []string{
		"--disable", "--silent", "--show-error", "--globoff", "--connect-timeout", "2", "http://" + netip.AddrPortFrom(ip, nodePort).String(),
	}})
	if err != nil {
		return err.Error()
	}
	switch status, err := p.Wait(ctx); {
	case err != nil:
		return err.Error()
	case status == refused:
		return "cannot connect"
	case status == timedOut:
		return "timed out"
	default:
		return strings.TrimSpace(p.Log())
	}
}
