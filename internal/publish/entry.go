// Package publish serves chosen Service ports at addresses of the node that the
// operator names. Nothing in a Service can add to them.
package publish

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
)

// Entry is one parsed ADDRESS:PORT=NAMESPACE/SERVICE:SERVICEPORT.
type Entry struct {
	text string
	// fixed addresses are bound whether or not the node has them.
	fixed []netip.Addr
	// within, if valid, stands for the addresses that the node has in it.
	within      netip.Prefix
	port        uint16
	service     types.NamespacedName
	servicePort intstr.IntOrString
}

// String returns the entry as it was typed.
func (e Entry) String() string {
	return e.text
}

// Parse returns the entries, or an error that begins with the one at fault.
func Parse(texts []string) ([]Entry, error) {
	var entries []Entry
	for _, text := range texts {
		entry, err := parseEntry(text)
		if err != nil {
			// A collision among the entries before it is the earlier fault.
			return nil, cmp.Or(firstCollision(entries), fmt.Errorf("%q: %w", text, err))
		}
		entries = append(entries, entry)
	}
	err := firstCollision(entries)
	if err != nil {
		return nil, err
	}
	return entries, nil
}

// Services returns the Services that the entries name.
func Services(entries []Entry) []types.NamespacedName {
	var names []types.NamespacedName
	for _, e := range entries {
		names = append(names, e.service)
	}
	return names
}

// CollidesWith reports whether e could take a port from a listener on addr,
// which may be a wildcard.
func (e Entry) CollidesWith(addr netip.AddrPort) bool {
	if addr.Addr().IsUnspecified() {
		return e.port == addr.Port()
	}
	return e.port == addr.Port() && slices.ContainsFunc(e.ranges(), netip.PrefixFrom(addr.Addr(), addr.Addr().BitLen()).Overlaps)
}

func (e Entry) ranges() []netip.Prefix {
	if e.within.IsValid() {
		return []netip.Prefix{e.within}
	}
	var ranges []netip.Prefix
	for _, addr := range e.fixed {
		ranges = append(ranges, netip.PrefixFrom(addr, addr.BitLen()))
	}
	return ranges
}

func parseEntry(text string) (Entry, error) {
	listen, target, hasTarget := strings.Cut(strings.TrimSpace(text), "=")
	colon := strings.LastIndex(listen, ":")
	service, servicePort, hasServicePort := strings.Cut(target, ":")
	namespace, name, hasNamespace := strings.Cut(service, "/")
	if !hasTarget || colon < 0 || !hasServicePort || !hasNamespace {
		return Entry{}, errors.New("the form is ADDRESS:PORT=NAMESPACE/SERVICE:SERVICEPORT")
	}

	e := Entry{text: text, service: types.NamespacedName{Namespace: namespace, Name: name}}
	if err := e.parseAddress(listen[:colon]); err != nil {
		return Entry{}, err
	}
	var err error
	if e.port, err = parsePort(listen[colon+1:]); err != nil {
		return Entry{}, err
	}
	for _, label := range []string{namespace, name} {
		if len(validation.IsDNS1123Label(label)) > 0 {
			return Entry{}, fmt.Errorf("%q cannot be the name of a namespace or a Service", label)
		}
	}
	if strings.Trim(servicePort, "0123456789") == "" {
		number, err := parsePort(servicePort)
		e.servicePort = intstr.FromInt32(int32(number))
		return e, err
	}
	if len(validation.IsDNS1123Label(servicePort)) > 0 {
		return Entry{}, fmt.Errorf("%q is neither the number nor the name of a Service port", servicePort)
	}
	e.servicePort = intstr.FromString(servicePort)
	return e, nil
}

func (e *Entry) parseAddress(text string) error {
	if text == "localhost" {
		e.fixed = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
		return nil
	}
	// A CIDR may have brackets around all of it, around its address, or none.
	bare := text
	if rest, ok := strings.CutPrefix(text, "["); ok && (strings.HasSuffix(rest, "]") || strings.Contains(rest, "]/")) {
		bare = strings.Replace(rest, "]", "", 1)
	}
	if prefix, err := netip.ParsePrefix(bare); err == nil && !prefix.Addr().Is4In6() {
		e.within = prefix.Masked()
		return nil
	}
	addr, err := netip.ParseAddr(bare)
	addr = addr.Unmap()
	switch {
	case err != nil:
		return fmt.Errorf("%q is not an IP address, a CIDR or localhost", text)
	case strings.Contains(bare, ":") && text == bare:
		return fmt.Errorf("an IPv6 address needs brackets: [%s]", bare)
	case addr.IsUnspecified():
		return fmt.Errorf("%s is a wildcard; for each of the node's addresses, use %[1]s/0", addr)
	case addr.IsMulticast() || needsZone(addr) || addr.Zone() != "":
		return fmt.Errorf("%s is multicast or tied to one link, and cannot be served", addr)
	}
	e.fixed = []netip.Addr{addr}
	return nil
}

func needsZone(addr netip.Addr) bool {
	return addr.Is6() && addr.IsLinkLocalUnicast()
}

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("%q is not a port number from 1 to 65535", text)
	}
	return uint16(port), nil
}
