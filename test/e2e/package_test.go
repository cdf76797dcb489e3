//go:build linux

package e2e

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	packageModule  = "github.com/localhostproxy/localhostproxy"
	packageVersion = "v0.0.0-test"
	packagePlugin  = "kubectl-localhost_nodeport"
)

var _ = describeModes("packages", []string{nftables}, func(mode string) {
	// expectServing runs each binary in dir, and returns the Kubernetes version in kube-proxy's metrics.
	expectServing := func(ctx context.Context, dir string) string {
		GinkgoHelper()
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		Expect(f.run(ctx, dir+"/kube-proxy", "--version")).To(MatchRegexp(`^Kubernetes v1\.\d+\.\d+\+localhostproxy\.%s\n$`, packageVersion))
		Expect(f.run(ctx, dir+"/"+addonName, "--version")).To(Equal(addonName + " " + packageVersion + "\n"))

		kubeProxy := f.startKubeProxy(ctx, cluster.KubeProxy{Binary: dir + "/kube-proxy", Mode: mode, Args: []string{mainGateOn}})
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		build := must(f.local.Metrics(ctx, f.metricsAddress))["kubernetes_build_info"]
		Expect(build).To(HaveLen(1))
		kubeProxy.Kill()
		f.expectRefused(ctx, "tcp", s.addr())

		addon := f.addonNew(ctx)
		addon.command.Path = dir + "/" + addonName
		addon.start()
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		return string(build[0].Metric["git_version"])
	}

	It("serve a NodePort from the tarball, whose binaries make install gives too", func(ctx context.Context) {
		release, name := packageMake(ctx, "release"), "localhostproxy_"+packageVersion+"_linux_"+runtime.GOARCH
		chart := addonName + "-" + packageVersion + ".tgz"
		plugin := packagePlugin + "_" + packageVersion + "_linux_" + runtime.GOARCH + ".tar.gz"
		Expect(packageRun(ctx, release, nil, "sha256sum", "--check", "SHA256SUMS_"+packageVersion)).To(Equal(plugin + ": OK\n" + name + ".tar.gz: OK\n" + chart + ": OK\n"))
		packageRun(ctx, release, nil, "tar", "-xzf", plugin)
		Expect(packageRun(ctx, release, nil, "./"+packagePlugin, "install", "--dry-run", "--from-image")).To(ContainSubstring("localhost/%s:%s", addonName, packageVersion))
		Expect(packageRun(ctx, release, nil, "helm", "template", chart)).To(ContainSubstring("localhost/%s:%s", addonName, packageVersion))
		packageRun(ctx, release, nil, "helm", "lint", "--strict", chart)
		packageRun(ctx, release, nil, "tar", "-xzf", name+".tar.gz")
		unpacked := filepath.Join(release, name)
		Expect(expectServing(ctx, unpacked)).To(HavePrefix("v1."))
		Expect(packageRun(ctx, addonCheckout, nil, "sh", "-c", `diff -r deploy "$0" | grep -v '^diff\|^[0-9-]'`, unpacked+"/deploy")).To(MatchRegexp(
			`^< +image: %[1]s:latest\n> +image: %[1]s:%[2]s\n$`, "localhost/"+addonName, packageVersion))
		Expect(os.ReadFile(unpacked + "/" + addonName + "_" + packageVersion + ".yaml")).To(BeEquivalentTo(
			strings.Replace(string(must(addonRender("deploy")).text), ":latest\n", ":"+packageVersion+"\n", 1)))

		prefix := packageMake(ctx, "install")
		for _, binary := range []string{"kube-proxy", addonName} {
			packageRun(ctx, prefix, nil, "cmp", "bin/"+binary, filepath.Join(unpacked, binary))
		}
	})

	It("serve a NodePort after go install from a git URL", func(ctx context.Context) {
		needProgram("git", "git")
		dir := GinkgoT().TempDir()
		packageRun(ctx, addonCheckout, []string{"MODULE=" + packageModule, "VERSION=" + packageVersion}, "bash", "-c", packageGoInstall, "bash", dir)
		Expect(expectServing(ctx, dir+"/bin")).To(HavePrefix("v0.0.0"), "docs/kube-proxy.md says so")
	})
}, own)

// packageGoInstall publishes the work tree as a tagged repository, and installs
// from there. The module cache is covered meanwhile, or it would keep this
// tree's files as that version for good. Go's index of modules would too, so it
// is turned off.
const packageGoInstall = `set -eu
cache=$(go env GOMODCACHE)
export GIT_CONFIG_GLOBAL=$1/gitconfig GIT_CONFIG_NOSYSTEM=1
git config --global user.name test
git config --global user.email test@example.com
git config --global "url.file://$1/repository.insteadOf" "https://$MODULE"
git init --quiet --bare "$1/repository"
git --git-dir="$1/repository" --work-tree=. add --all
git --git-dir="$1/repository" --work-tree=. commit --quiet --message=test
git --git-dir="$1/repository" tag "$VERSION"
cd "$1"
mkdir upper
GODEBUG=goindex=0 GOPRIVATE=$MODULE GOSUMDB=off GOBIN=$1/bin unshare --mount sh -ec '
	mount -t tmpfs tmpfs upper
	mkdir upper/files upper/work
	mount -t overlay -o "lowerdir=$1,upperdir=$PWD/upper/files,workdir=$PWD/upper/work" overlay "$1"
	go install -ldflags=-w "$MODULE/cmd/...@$VERSION"' sh "$cache"`

// packageMake runs the script of a make target for this machine's architecture,
// and returns the directory that has its results.
func packageMake(ctx context.Context, target string, env ...string) string {
	GinkgoHelper()
	dir := GinkgoT().TempDir()
	packageRun(ctx, addonCheckout, append(packageSettings(dir), env...), "hack/"+target+".sh")
	return dir
}

func packageSettings(dir string) []string {
	return []string{"VERSION=" + packageVersion, "ARCHES=" + runtime.GOARCH, "SYSTEMS=linux", "RELEASE=" + dir, "PREFIX=" + dir}
}

func packageRun(ctx context.Context, dir string, env []string, argv ...string) string {
	GinkgoHelper()
	out, err := packageCommand(ctx, dir, env, argv...).CombinedOutput()
	Expect(err).NotTo(HaveOccurred(), "%s:\n%s", strings.Join(argv, " "), out)
	return string(out)
}

// packageCommand gives way to the specs of the other modes, which run meanwhile.
func packageCommand(ctx context.Context, dir string, env []string, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "nice", argv...)
	cmd.Dir, cmd.Env = dir, append(append(os.Environ(), "GOPROXY=off"), env...)
	return cmd
}
