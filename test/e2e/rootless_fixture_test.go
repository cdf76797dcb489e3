//go:build linux

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/rootless-containers/rootlesskit/v3/pkg/api/client"
	"github.com/rootless-containers/rootlesskit/v3/pkg/port"
	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// rootlessKit is a RootlessKit that a user who is not root runs on the local
// node. That node plays the real host, and the add-on runs in the child.
type rootlessKit struct {
	f *fixture
	// socket is the path of its API, and ports is a client of it.
	socket string
	ports  port.Manager

	childPID string
	// public turns paths under _output into ones that the user can reach.
	public *strings.Replacer
}

// rootlessScript runs RootlessKit in a mount namespace where /etc knows the user.
const rootlessScript = `dir=$1 uid=$2; shift 2
mount -t overlay -o "ro,lowerdir=$dir/etc:/etc" overlay /etc &&
exec setpriv --reuid="$uid" --regid="$uid" --clear-groups rootlesskit --state-dir="$dir/state" --subid-source=static --net=none "$@" \
	sleep infinity`

func (f *fixture) rootlessStart(ctx context.Context, portDriver string) *rootlessKit {
	GinkgoHelper()
	needProgram("newuidmap", "uidmap")
	if cluster.Rootless() {
		skipLoudly("RootlessKit needs a range of user IDs, which only root can give it; run as root")
	}
	uid, dir := addonDeploy(ctx).uid(), addonPublicDir()
	k := &rootlessKit{f: f, socket: dir + "/state/api.sock", public: rootlessFurnish(dir, uid)}
	process := f.track(must(f.local.Start(cluster.Command{
		Path: "unshare", Args: []string{"--mount", "sh", "-c", rootlessScript, "sh", dir, fmt.Sprint(uid), "--port-driver=" + portDriver},
		Env: []string{"PATH=" + dir + "/bin:" + k.public.Replace(os.Getenv("PATH")), "LD_LIBRARY_PATH=" + k.public.Replace(os.Getenv("LD_LIBRARY_PATH"))},
	})))
	Expect(process.Await(ctx, func(ctx context.Context) error {
		api, err := client.New(k.socket)
		if err != nil {
			return err
		}
		k.ports = api.PortManager()
		_, err = api.Info(ctx)
		return err
	})).To(Succeed())
	Expect(addonProcStatus(process.PID())).To(And(HaveKeyWithValue("Uid", fmt.Sprint(uid)), HaveKeyWithValue("CapEff", "0")))
	k.childPID = string(must(os.ReadFile(dir + "/state/child_pid")))
	k.connect(ctx)
	return k
}

// rootlessFurnish puts in dir what an administrator would install for the user.
func rootlessFurnish(dir string, uid int) *strings.Replacer {
	GinkgoHelper()
	for _, name := range []string{"etc", "bin", "output"} {
		Expect(os.Mkdir(filepath.Join(dir, name), 0o755)).To(Succeed())
	}
	for name, content := range map[string]string{
		"passwd": fmt.Sprintf("root:x:0:0::/root:/bin/sh\nuser:x:%d:%[1]d::%s:/bin/sh\n", uid, dir),
		"subuid": "user:200000:65536\n",
		"subgid": "user:200000:65536\n",
	} {
		Expect(os.WriteFile(filepath.Join(dir, "etc", name), []byte(content), 0o644)).To(Succeed())
	}
	// A package that is only unpacked may have lost the set-user-ID bit.
	for _, name := range []string{"newuidmap", "newgidmap"} {
		path := filepath.Join(dir, "bin", name)
		Expect(os.WriteFile(path, must(os.ReadFile(must(exec.LookPath(name)))), 0o755)).To(Succeed())
		Expect(os.Chmod(path, os.ModeSetuid|0o755)).To(Succeed())
	}
	// The checkout may be under a private home directory.
	output := filepath.Dir(filepath.Dir(must(exec.LookPath("rootlesskit"))))
	Expect(unix.Mount(output, dir+"/output", "", unix.MS_BIND, "")).To(Succeed())
	return strings.NewReplacer(output, dir+"/output")
}

// connect routes the child through the node, as one more pod. It stands in for
// the network drivers, which need a tap device that the user may open.
func (k *rootlessKit) connect(ctx context.Context) {
	GinkgoHelper()
	inChild := func(args ...string) {
		k.f.run(ctx, "nsenter", append([]string{"--net", "--target", k.childPID, "ip"}, args...)...)
	}
	k.f.run(ctx, "ip", "link", "add", "rootless", "up", "type", "veth", "peer", "name", "eth0", "netns", k.childPID)
	inChild("link", "set", "eth0", "up")
	for _, cidr := range k.f.local.PodCIDRs {
		bytes := cidr.Addr().AsSlice()
		bytes[len(bytes)-1] = 249
		router, _ := netip.AddrFromSlice(bytes)
		length := fmt.Sprint("/", router.BitLen()-2)
		k.f.run(ctx, "ip", "address", "add", router.String()+length, "dev", "rootless", "nodad")
		inChild("address", "add", router.Next().String()+length, "dev", "eth0", "nodad")
		inChild("route", "add", "default", "via", router.String())
	}
}

// addonNew returns a pod that runs in the child, with UDP on.
func (k *rootlessKit) addonNew(ctx context.Context, more ...string) *addonPod {
	GinkgoHelper()
	p := k.f.addonNew(ctx, append(more, addonUDP, "--v=2")...)
	enter := []string{"--user", "--net", "--preserve-credentials", "--target", k.childPID, k.public.Replace(must(exec.LookPath(addonName)))}
	p.command.Path, p.command.Args = "nsenter", append(enter, p.command.Args...)
	return p
}

// addonForwarding starts a pod that is given the API socket.
func (k *rootlessKit) addonForwarding(ctx context.Context, more ...string) *addonPod {
	GinkgoHelper()
	return k.addonNew(ctx, append(more, "--rootlesskit-socket="+k.socket)...).start().awaitReady(ctx)
}

// addForeign adds a mapping as k3s or a person would.
func (k *rootlessKit) addForeign(ctx context.Context, proto string, parentPort, childPort int32) port.Status {
	GinkgoHelper()
	return *must(k.ports.AddPort(ctx, port.Spec{Proto: proto, ParentIP: "127.0.0.1", ParentPort: int(parentPort), ChildIP: "127.0.0.1", ChildPort: int(childPort)}))
}
