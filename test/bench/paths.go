package main

import (
	"embed"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"text/template"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// role says what a path's figures are compared with.
type role int

const (
	// limit is the kernel path, which has no proxy process.
	limit role = iota
	// subject is the path that the targets are about.
	subject
	// shortcut is the add-on's kernel redirect, which should match the limit.
	shortcut
	// peer is a userspace path that the subject should match.
	peer
	// lastRelease is our own, which the subject should keep up with.
	lastRelease
	// otherBuild is shown, but sets no target.
	otherBuild
)

// path is one way from 127.0.0.1 to a pod.
type path struct {
	name string
	role role
	udp  bool
	// kubeProxy runs on the path's node even where a daemon carries the
	// traffic, so that all paths pay for conntrack and for Service rules.
	kubeProxy cluster.KubeProxy
	// daemon is nil where kube-proxy carries the traffic.
	daemon func(daemonConfig) (cluster.Command, error)
	tuned  bool
	// addon is set where the add-on relays the traffic.
	addon bool
}

func (p path) String() string { return p.name }

const (
	kernelName   = "kernel"
	alphaName    = "alpha"
	releasedName = "released"
	ourGates     = "--feature-gates=LocalhostNodePortUserspaceProxy=true,LocalhostNodePortUDPProxy=true"
)

var (
	rulesOnly = cluster.KubeProxy{Binary: cluster.StockKubeProxy, Mode: "nftables"}

	defaultPaths = []path{
		{name: kernelName, role: limit, udp: true, kubeProxy: cluster.KubeProxy{Binary: cluster.StockKubeProxy, Mode: "iptables"}},
		{name: "redirect", role: shortcut, kubeProxy: rulesOnly},
		ourPath("ours", cluster.OurKubeProxy, subject),
		ourPath(releasedName, cluster.OurKubeProxy+"-released", lastRelease),
		{name: alphaName, role: peer, kubeProxy: cluster.KubeProxy{Binary: cluster.StockKubeProxy, Mode: "nftables", Args: []string{
			"--feature-gates=KubeProxyNFTablesLocalhostNodePorts=true", "--nodeport-addresses=primary,localhost",
		}}},
		{name: "haproxy", role: peer, kubeProxy: rulesOnly, daemon: haproxy, tuned: true},
		{name: "nginx", role: peer, udp: true, kubeProxy: rulesOnly, daemon: nginx, tuned: true},
	}
	// untunedPaths show whether the tuning is fair.
	untunedPaths = []path{
		{name: "haproxy-untuned", role: peer, kubeProxy: rulesOnly, daemon: haproxy},
		{name: "nginx-untuned", role: peer, udp: true, kubeProxy: rulesOnly, daemon: nginx},
	}
)

func ourPath(name, binary string, r role) path {
	return path{name: name, role: r, udp: true, kubeProxy: cluster.KubeProxy{Binary: binary, Mode: "nftables", Args: []string{ourGates}}}
}

//go:embed templates
var templateFiles embed.FS

var templates = template.Must(template.ParseFS(templateFiles, "templates/*"))

// daemonConfig is what the configuration templates see.
type daemonConfig struct {
	// Splice and large buffers slow small messages, so bulk streams have a
	// listener of their own, and a daemon meets each load at its best.
	Listen, ListenBulk, Server netip.AddrPort
	Tuned                      bool
	MaxFiles                   int
	// Dir is the daemon's own.
	Dir string
	// StreamModule is empty unless nginx has to load it.
	StreamModule string
}

// MaxConnections leaves some descriptors for pipes and listeners.
func (c daemonConfig) MaxConnections() int { return (c.MaxFiles - 1024) / 2 }

func haproxy(config daemonConfig) (cluster.Command, error) {
	file := filepath.Join(config.Dir, "haproxy.cfg")
	return cluster.Command{Path: "haproxy", Args: []string{"-db", "-f", file}}, render(file, config)
}

func nginx(config daemonConfig) (cluster.Command, error) {
	binary, err := exec.LookPath("nginx")
	if err != nil {
		return cluster.Command{}, err
	}
	module := filepath.Join(filepath.Dir(binary), "../lib/nginx/modules/ngx_stream_module.so")
	if _, err := os.Stat(module); err == nil {
		config.StreamModule = module
	}
	file := filepath.Join(config.Dir, "nginx.conf")
	return cluster.Command{Path: binary, Args: []string{"-e", "stderr", "-c", file}}, render(file, config)
}

// render writes a file from the template that has its name.
func render(file string, data any) error {
	out, err := os.Create(file)
	if err != nil {
		return err
	}
	return errors.Join(templates.ExecuteTemplate(out, filepath.Base(file), data), out.Close())
}
