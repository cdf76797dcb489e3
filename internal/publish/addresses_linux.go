package publish

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"k8s.io/apimachinery/pkg/util/wait"
)

// ipvsDevice is where ipvs mode assigns every cluster IP and external IP. Those
// are Services' addresses, not the node's.
const ipvsDevice = "kube-ipvs0"

// addressPause lets a burst of address changes be taken as one.
const addressPause = 100 * time.Millisecond

// Run follows the node's addresses until ctx is done, if any entry needs them.
func (p *Publisher) Run(ctx context.Context) {
	if !slices.ContainsFunc(p.config.Entries, func(e Entry) bool { return e.within.IsValid() }) {
		return
	}
	var reported string
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := p.followAddresses(ctx); err != nil && err.Error() != reported {
			p.logger.Error(err, "Cannot follow the node's addresses; still trying")
			reported = err.Error()
		}
	}, time.Second)
}

// followAddresses returns nil when ctx is done, or when the kernel has dropped
// notices and the subscription must be made again.
func (p *Publisher) followAddresses(ctx context.Context) error {
	ctx, unsubscribe := context.WithCancel(ctx)
	defer unsubscribe()
	notices := make(chan netlink.AddrUpdate)
	if err := netlink.AddrSubscribe(notices, ctx.Done()); err != nil {
		return err
	}
	changed := make(chan struct{}, 1)
	go func() {
		defer close(changed)
		for range notices {
			select {
			case changed <- struct{}{}:
			default:
			}
		}
	}()

	for subscribed := true; subscribed; {
		// A listing is interrupted only by a change, which brings us here again.
		if addrs, err := nodeAddresses(); err == nil {
			p.setNodeAddrs(addrs)
		} else if !errors.Is(err, netlink.ErrDumpInterrupted) {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case _, subscribed = <-changed:
			time.Sleep(addressPause)
		}
	}
	return nil
}

func nodeAddresses() ([]netip.Addr, error) {
	assigned, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	skip := -1
	if link, err := netlink.LinkByName(ipvsDevice); err == nil {
		skip = link.Attrs().Index
	}
	var addrs []netip.Addr
	for _, a := range assigned {
		if addr, ok := netip.AddrFromSlice(a.IP); ok && a.LinkIndex != skip {
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs, nil
}
