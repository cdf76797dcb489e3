package redirect

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"
)

func openCgroup(dir string) (*os.File, error) {
	// A node that also has cgroup v1 mounts v2 there.
	if unified := filepath.Join(dir, "unified"); !isCgroup2(dir) && isCgroup2(unified) {
		dir = unified
	}
	if _, err := os.Stat(dir); err == nil && !isCgroup2(dir) {
		return nil, errors.New("that is not a cgroup v2 mount")
	}
	// The hook would attach, and cover no client.
	if members, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs")); os.Getpid() == 1 && slices.Contains(strings.Fields(string(members)), "1") {
		return nil, errors.New("that is this container's own cgroup; mount the node's, as deploy/redirect does")
	}
	return os.Open(dir)
}

func isCgroup2(dir string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(dir, &fs) == nil && fs.Type == unix.CGROUP2_SUPER_MAGIC
}

// findOutsider goes by listeners, such as the kubelet's, because a pod sees no other
// process of its node. A node that is a container has a root that is not the machine's.
func (h *hook) findOutsider() (netip.AddrPort, error) {
	cgroups := os.DirFS(h.cgroup)
	if _, err := fs.Stat(cgroups, "cgroup.type"); errors.Is(err, fs.ErrNotExist) {
		// Only the machine's root lacks that file.
		return netip.AddrPort{}, nil
	}
	// Cgroups come and go meanwhile.
	before, beforeErr := cgroupIDs(cgroups)
	listeners4, err4 := listenersOf(unix.AF_INET)
	listeners6, err6 := listenersOf(unix.AF_INET6)
	after, afterErr := cgroupIDs(cgroups)
	if err := errors.Join(beforeErr, err4, err6, afterErr); err != nil {
		return netip.AddrPort{}, err
	}
	return firstOutside(slices.Concat(listeners4, listeners6), before.Union(after), uint32(os.Geteuid())), nil
}

// listener is a TCP one, with the user and the cgroup of the process that made it.
type listener struct {
	address netip.AddrPort
	uid     uint32
	cgroup  uint64
}

func firstOutside(listeners []listener, covered sets.Set[uint64], ownUID uint32) netip.AddrPort {
	for _, l := range listeners {
		addr := l.address.Addr()
		// Docker's resolver listens on a node's loopback from outside the node. And the ports
		// that we have inherited, which are never wildcards, keep a cgroup that has gone.
		tellsNothing := addr.IsLoopback() || l.uid == ownUID && !addr.IsUnspecified()
		if !tellsNothing && !covered.Has(l.cgroup) {
			return l.address
		}
	}
	return netip.AddrPort{}
}

// cgroupIDs returns those of a whole tree. Each is its directory's inode number.
func cgroupIDs(cgroups fs.FS) (sets.Set[uint64], error) {
	ids := sets.New[uint64]()
	err := fs.WalkDir(cgroups, ".", func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			var info fs.FileInfo
			if info, err = entry.Info(); err == nil {
				ids.Insert(info.Sys().(*syscall.Stat_t).Ino)
			}
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
	return ids, err
}

// diagRequest is the kernel's struct inet_diag_req_v2.
type diagRequest struct {
	Family, Protocol uint8
	_                [2]byte
	States           uint32
	_                [48]byte
}

// diagReply is its struct inet_diag_msg.
type diagReply struct {
	_       [4]byte
	Port    [2]byte
	_       [2]byte
	Address [16]byte
	_       [40]byte
	UID     uint32
	_       [4]byte
}

// listenersOf lists the network namespace's. The netlink package's own functions leave out the cgroup.
func listenersOf(family uint8) ([]listener, error) {
	query, err := binary.Append(nil, binary.NativeEndian, diagRequest{Family: family, Protocol: unix.IPPROTO_TCP, States: 1 << netlink.TCP_LISTEN})
	if err != nil {
		return nil, err
	}
	request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
	request.AddRawData(query)
	messages, err := request.Execute(unix.NETLINK_INET_DIAG, nl.SOCK_DIAG_BY_FAMILY)
	if err != nil {
		return nil, err
	}
	var listeners []listener
	for _, message := range messages {
		var reply diagReply
		size, err := binary.Decode(message, binary.NativeEndian, &reply)
		if err != nil {
			return nil, err
		}
		attributes, err := nl.ParseRouteAttrAsMap(message[size:])
		if err != nil {
			return nil, err
		}
		l := listener{uid: reply.UID}
		if _, err := binary.Decode(attributes[netlink.INET_DIAG_CGROUP_ID].Value, binary.NativeEndian, &l.cgroup); err != nil {
			return nil, err
		}
		addr := netip.AddrFrom16(reply.Address).Unmap()
		if family == unix.AF_INET {
			addr = netip.AddrFrom4([4]byte(reply.Address[:]))
		}
		l.address = netip.AddrPortFrom(addr, binary.BigEndian.Uint16(reply.Port[:]))
		listeners = append(listeners, l)
	}
	return listeners, nil
}
