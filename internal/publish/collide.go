package publish

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sort"
)

// claim is a port on a range of addresses.
type claim struct {
	port   uint16
	prefix netip.Prefix
}

// firstCollision names the first entry that could share a socket with an earlier one, and the first of those.
func firstCollision(entries []Entry) error {
	if !anyCollide(entries) {
		return nil
	}
	culprit := entries[sort.Search(len(entries), func(i int) bool { return anyCollide(entries[:i+1]) })]
	earlier := entries[slices.IndexFunc(entries, func(e Entry) bool { return anyCollide([]Entry{e, culprit}) })]
	return fmt.Errorf("%q collides with %q", culprit, earlier)
}

// anyCollide compares only neighbours in sorted order. That is enough: two prefixes overlap
// only if one holds the other, and then it also holds the start of each prefix between them.
func anyCollide(entries []Entry) bool {
	claims := make([]claim, 0, len(entries))
	for _, e := range entries {
		for _, prefix := range e.ranges() {
			claims = append(claims, claim{port: e.port, prefix: prefix})
		}
	}
	slices.SortFunc(claims, func(a, b claim) int {
		return cmp.Or(cmp.Compare(a.port, b.port), a.prefix.Addr().Compare(b.prefix.Addr()))
	})
	for i := 1; i < len(claims); i++ {
		if claims[i-1].port == claims[i].port && claims[i-1].prefix.Overlaps(claims[i].prefix) {
			return true
		}
	}
	return false
}
