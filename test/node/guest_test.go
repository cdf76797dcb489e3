//go:build linux

package node

import (
	"context"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	// nodeIP is the guest's address, in guest/root/etc/boot.
	nodeIP = "10.0.2.15"
	// shellPort is in guest/root/etc/inittab.
	shellPort   = "2323"
	kubeletPort = "10250"
)

var qemu *cluster.Process

// bootNode returns once the Node is ready, with the image that its pods need.
func bootNode(ctx context.Context) {
	GinkgoHelper()
	// QEMU listens at the guest's address. Clients from loopback appear in there as its router.
	here(ctx, "ip route replace local "+nodeIP+" dev lo src 127.0.0.1")
	qemu = must(testCluster.Gateway().Start(cluster.Command{
		Path: checkout + "/hack/node-guest.sh", Args: []string{testCluster.Kubeconfig, nodeIP, shellPort, kubeletPort, registryPort},
	}))
	Expect(qemu.Await(ctx, func(ctx context.Context) error {
		// Until the guest has its address, QEMU holds a client for long.
		ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
		defer cancel()
		_, err := tryOnNode(ctx, "test -S /run/containerd/containerd.sock")
		return err
	})).To(Succeed())
	importPause(ctx)
	here(ctx, "kubectl wait --for=create node/node --timeout=3m && kubectl wait --for=condition=Ready node/node --timeout=3m")
}

// replaceNode does what an autoscaler would. The new node has an empty disk, but for the
// images of pause, kube-proxy and the registry.
func replaceNode(ctx context.Context) {
	GinkgoHelper()
	qemu.Kill()
	// The pods would be collected, but only after a minute.
	here(ctx, "kubectl delete node node; kubectl delete pods --all --all-namespaces --force")
	bootNode(ctx)
	importImage(ctx, stockArchive)
	startRegistry(ctx)
}

// onNode runs a script as root in the guest, and returns its output.
func onNode(ctx context.Context, script string) string {
	GinkgoHelper()
	return must(tryOnNode(ctx, script))
}

func tryOnNode(ctx context.Context, script string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(nodeIP, shellPort))
	if err != nil {
		return "", err
	}
	// Cancelling closes it.
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	const success = "\nthe script succeeded\n"
	if _, err := fmt.Fprintf(conn, "(set -e\n%s\n) </dev/null 2>&1; [ $? != 0 ] || printf '%s'; exit\n", script, success); err != nil {
		return "", err
	}
	reply, err := io.ReadAll(conn)
	out, succeeded := strings.CutSuffix(string(reply), success)
	if !succeeded {
		return "", fmt.Errorf("on the node, %q failed (%v):\n%s", script, err, out)
	}
	return strings.TrimSpace(out), nil
}

// inGuest returns the path at which the guest sees one of this machine's files.
func inGuest(path string) string {
	GinkgoHelper()
	return "/machine" + must(filepath.EvalSymlinks(must(filepath.Abs(path))))
}
