package redirect

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"
)

func TestDenialNamesItsRealCause(t *testing.T) {
	capable := confinement{capable: true, label: "container_t"}
	for _, c := range []struct {
		confinement confinement
		err         error
		want        string
	}{
		{confinement{}, unix.EPERM, "it takes the capabilities"},
		// The usual profiles allow the call only with the capability.
		{confinement{filtered: true}, unix.EPERM, "it takes the capabilities"},
		{confinement{capable: true, filtered: true}, unix.EPERM, "the pod's seccomp profile"},
		{confinement{capable: true, filtered: true}, ebpf.ErrNotSupported, "the pod's seccomp profile"},
		{capable, unix.EACCES, `SELinux or another security module denies BPF to this process, whose label is "container_t"`},
		{capable, &ebpf.VerifierError{Cause: unix.EACCES}, "SELinux"},
		{capable, &ebpf.VerifierError{Cause: unix.EACCES, Log: []string{"R1 invalid"}}, "the kernel's verifier"},
		{capable, fmt.Errorf("%w: %w", errAttaching, unix.EPERM), "another program has attached"},
		{capable, unix.EPERM, "a security module"},
		{capable, unix.ENOPROTOOPT, "it takes Linux 5.14"},
		{capable, unix.ENOMEM, unix.ENOMEM.Error()},
	} {
		if got := c.confinement.explain(c.err).Error(); !strings.HasPrefix(got, c.want) {
			t.Errorf("for %+v and %v it says: %s", c.confinement, c.err, got)
		}
	}
}

func TestOnlyTheNodesOwnListenersShowAGap(t *testing.T) {
	const root, us, inside, outside = 0, 65532, 7, 8
	at := netip.MustParseAddrPort
	for l, want := range map[listener]bool{
		{at("[::]:10250"), root, inside}:        false,
		{at("[::]:10250"), root, outside}:       true,
		{at("192.0.2.1:10250"), root, outside}:  true,
		{at("0.0.0.0:22"), us, outside}:         true,
		{at("127.0.0.11:40000"), root, outside}: false,
		{at("192.0.2.1:443"), us, outside}:      false,
	} {
		if got := firstOutside([]listener{l}, sets.New[uint64](inside), us); (got == l.address) != want {
			t.Errorf("of %+v it finds %v", l, got)
		}
	}
}
