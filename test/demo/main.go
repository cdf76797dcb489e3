// Command demo shows, on a throwaway cluster, what a node's loopback gives with
// the feature gate off and on. With -shell it opens a shell inside a node.
package main

import (
	"context"
	_ "embed"
	"flag"
	"fmt"
	"net/http"
	"os"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	gate = "LocalhostNodePortUserspaceProxy"
	// These two are as in web.yaml.
	nodePort = 30080
	podPort  = 8080
)

//go:embed web.yaml
var webService []byte

func main() {
	mode := flag.String("mode", "nftables", "kube-proxy's mode")
	shell := flag.Bool("shell", false, "open a shell inside a node")
	flag.Parse()
	cluster.Isolate()

	scene := compare
	if *shell {
		scene = openShell
	}
	if err := run(context.Background(), scene, *mode); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, scene func(context.Context, *cluster.Cluster, string) error, mode string) error {
	say("Starting a throwaway cluster: etcd, kube-apiserver, and nodes as network namespaces")
	c, err := cluster.Start(ctx)
	if err != nil {
		return err
	}
	say("Applying test/demo/web.yaml: Service web, with NodePort %d", nodePort)
	if err := c.Apply(ctx, webService); err != nil {
		return err
	}
	return scene(ctx, c, mode)
}

func say(format string, args ...any) {
	fmt.Printf("==> "+format+"\n", args...)
}

// addProxiedNode adds a node on which our kube-proxy has synced.
func addProxiedNode(ctx context.Context, c *cluster.Cluster, name, mode, gates string) (*cluster.Node, *cluster.Process, error) {
	args := []string{"--feature-gates=" + gates}
	say("Starting on %s: kube-proxy --proxy-mode=%s %s", name, mode, args[0])
	node, err := c.AddNode(ctx, cluster.NodeConfig{Name: name})
	if err != nil {
		return nil, nil, err
	}
	proxy, err := node.StartKubeProxy(ctx, cluster.KubeProxy{Binary: cluster.OurKubeProxy, Mode: mode, Args: append(args, "-v=2")})
	return node, proxy, err
}

// greeting is what a pod answers.
func greeting(pod string) string { return "hello from " + pod }

// serveGreeting answers HTTP on a port of the pod until the server is closed.
func serveGreeting(pod *cluster.Pod, name string, port int32) (*http.Server, error) {
	listener, err := pod.Listen("tcp", fmt.Sprintf(":%d", port))
	if err != nil {
		return nil, err
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintln(w, greeting(name)) // The client may have left.
	})}
	go func() { _ = server.Serve(listener) }() // It ends when it is closed.
	return server, nil
}
