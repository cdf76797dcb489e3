package redirect

import (
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// maxRoutes is every port at four addresses. Only those in use take memory.
const maxRoutes = 4 << 16

// hook is the attached programs and their maps. Only this process's descriptors keep
// those alive, so they go with it, however it ends.
type hook struct {
	// cgroup is the directory that it is attached to.
	cgroup string
	// routes has a routeValue for each redirected address, trials a trialValue for the cookie of
	// each probe's socket, and origins the address that each redirected socket asked for.
	routes, trials, origins *ebpf.Map
	closers                 []io.Closer
}

// attach returns an error that an operator can act on.
func attach(cgroupRoot string) (*hook, error) {
	cgroup, err := openCgroup(cgroupRoot)
	if err != nil {
		return nil, fmt.Errorf("--cgroup-root=%s: %w", cgroupRoot, err)
	}
	defer func() { _ = cgroup.Close() }()
	h := &hook{cgroup: cgroup.Name()}
	if err := h.load(int(cgroup.Fd())); err != nil {
		h.close()
		return nil, ownConfinement().explain(err)
	}
	return h, nil
}

func (h *hook) load(cgroup int) error {
	netns, err := netnsCookie()
	if err != nil {
		return err
	}
	if err := h.makeMaps(); err != nil {
		return err
	}
	for _, spec := range []*ebpf.ProgramSpec{
		programSpec("lnp_peer4", ebpf.AttachCgroupInet4GetPeername, h.peerProgram(ipv4Fields)),
		programSpec("lnp_peer6", ebpf.AttachCgroupInet6GetPeername, h.peerProgram(ipv6Fields)),
		programSpec("lnp_connect4", ebpf.AttachCGroupInet4Connect, h.connectProgram(ipv4Fields, netns)),
		programSpec("lnp_connect6", ebpf.AttachCGroupInet6Connect, h.connectProgram(ipv6Fields, netns)),
	} {
		if err := h.attachProgram(cgroup, spec); err != nil {
			return err
		}
	}
	return nil
}

func netnsCookie() (uint64, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	return cookie, os.NewSyscallError("getsockopt SO_NETNS_COOKIE", err)
}

func (h *hook) makeMaps() error {
	// The library blames an old kernel for any failure to make a map with flags. This one gives the real error.
	plain, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	if err != nil {
		return err
	}
	_ = plain.Close()

	h.routes, err = h.newMap(&ebpf.MapSpec{
		Name: "lnp_routes", Type: ebpf.Hash, KeySize: addressSize, ValueSize: uint32(binary.Size(routeValue{})), MaxEntries: maxRoutes,
	})
	if err != nil {
		return err
	}
	h.trials, err = h.newMap(&ebpf.MapSpec{
		Name: "lnp_trials", Type: ebpf.Hash, KeySize: 8, ValueSize: uint32(binary.Size(trialValue{})), MaxEntries: checkers,
	})
	if err != nil {
		return err
	}
	// The kernel frees a socket's entry with the socket. It wants this kind of map to have types.
	word := &btf.Int{Name: "int", Size: 4}
	h.origins, err = h.newMap(&ebpf.MapSpec{
		Name: "lnp_origins", Type: ebpf.SkStorage, KeySize: 4, ValueSize: addressSize,
		Key: word, Value: &btf.Array{Index: word, Type: word, Nelems: addressSize / 4},
	})
	return err
}

func (h *hook) newMap(spec *ebpf.MapSpec) (*ebpf.Map, error) {
	spec.Flags = unix.BPF_F_NO_PREALLOC
	m, err := ebpf.NewMap(spec)
	if err == nil {
		h.closers = append(h.closers, m)
	}
	return m, err
}

func programSpec(name string, at ebpf.AttachType, instructions asm.Instructions) *ebpf.ProgramSpec {
	return &ebpf.ProgramSpec{Name: name, Type: ebpf.CGroupSockAddr, AttachType: at, Instructions: instructions, License: "Apache-2.0"}
}

func (h *hook) attachProgram(cgroup int, spec *ebpf.ProgramSpec) error {
	program, err := ebpf.NewProgram(spec)
	if err != nil {
		return err
	}
	h.closers = append(h.closers, program)
	// link.AttachCgroup could fall back on a kind of attachment that outlives the process.
	attached, err := link.AttachRawLink(link.RawLinkOptions{Target: cgroup, Program: program, Attach: spec.AttachType})
	if err != nil {
		return fmt.Errorf("%w: %w", errAttaching, err)
	}
	h.closers = append(h.closers, attached)
	return nil
}

func (h *hook) put(r route) error {
	return h.routes.Put(addressOf(r.Socket), valueOf(r))
}

func (h *hook) remove(socket netip.AddrPort) {
	// This fails only if there is no such entry.
	_ = h.routes.Delete(addressOf(socket))
}

func (h *hook) close() {
	for _, closer := range slices.Backward(h.closers) {
		// The exit closes whatever this cannot.
		_ = closer.Close()
	}
}
