package redirect

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

const (
	// probeTries lets a Service with some broken pods still count as reached.
	probeTries   = 5
	probeTimeout = time.Second
)

// dropSYNACK keeps a handshake from ending, and lets a refusal through. Byte 13 has TCP's flags.
var dropSYNACK = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_B | unix.BPF_ABS, K: 13},
	{Code: unix.BPF_JMP | unix.BPF_JSET | unix.BPF_K, K: 0x02, Jf: 1},
	{Code: unix.BPF_RET | unix.BPF_K, K: 0},
	{Code: unix.BPF_RET | unix.BPF_K, K: 0xffff},
}

// reachesPod reports whether a SYN to a cluster IP is answered, which shows that
// kube-proxy has its rules. The answer is dropped, so the pod sees no connection.
func reachesPod(ctx context.Context, clusterIP netip.AddrPort, tries int) bool {
	for ; tries > 0 && ctx.Err() == nil; tries-- {
		if probe(ctx, clusterIP) {
			return true
		}
	}
	return false
}

func probe(ctx context.Context, to netip.AddrPort) bool {
	fd, err := unix.Socket(sockaddr.Domain(to), unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(fd) }()
	filter := unix.SockFprog{Len: uint16(len(dropSYNACK)), Filter: &dropSYNACK[0]}
	if err := unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &filter); err != nil {
		return false
	}
	if err := syscall.Connect(fd, sockaddr.From(to)); !errors.Is(err, unix.EINPROGRESS) {
		return false
	}
	// No event tells of a drop.
	for waited := time.Millisecond; !hasDropped(fd); waited += waited / 2 {
		if failure, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR); failure != 0 || waited > probeTimeout || ctx.Err() != nil {
			return false
		}
		time.Sleep(waited / 2)
	}
	return true
}

func hasDropped(fd int) bool {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO, uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return info[unix.SK_MEMINFO_DROPS] > 0
}
