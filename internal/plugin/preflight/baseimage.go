// Package preflight finds out, before anything is changed, what would keep the add-on from
// starting or its clients from arriving.
package preflight

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strings"

	"github.com/distribution/reference"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/localhostproxy/localhostproxy/internal/loader"
)

// listedImages is how many images a kubelet reports by default: the largest.
const listedImages = 50

// kind orders images by how sure a node that joins later is to have them.
type kind int

const (
	// pause is the runtime's own, without which no pod starts.
	pause kind = iota
	kubeProxy
	other
)

// candidate is an image that some node reports.
type candidate struct {
	name    string
	kind    kind
	version *version.Version
	size    int64
	nodes   map[string]bool
}

// BaseImage returns an image that every node has. It is sure if a new node will have it too.
func BaseImage(nodes []v1.Node) (image string, sure bool, err error) {
	candidates := candidatesOn(nodes)
	if len(candidates) == 0 {
		return "", false, errors.New("no node reports an image that the add-on could start in; name the runtime's pause image with --base-image")
	}
	for _, c := range candidates {
		if len(c.missingOn(nodes)) == 0 {
			return c.name, c.kind != other, nil
		}
	}
	nearest := slices.MaxFunc(candidates, func(a, b *candidate) int { return len(a.nodes) - len(b.nodes) })
	missing := nearest.missingOn(nodes)
	return "", false, fmt.Errorf("the nodes have no image in common: the nearest, %s, is missing on %d of %d, such as %s. "+
		"With --base-image, name one that each node has, or can pull without the add-on", nearest.name, len(missing), len(nodes), missing[0])
}

// NeedsImageList reports whether BaseImage fails while a node has not reported its images.
func NeedsImageList(nodes []v1.Node) bool {
	_, _, err := BaseImage(nodes)
	return err != nil && slices.ContainsFunc(nodes, listsNoImage)
}

func listsNoImage(node v1.Node) bool {
	return len(node.Status.Images) == 0
}

// candidatesOn returns the best first.
func candidatesOn(nodes []v1.Node) []*candidate {
	byName := map[string]*candidate{}
	for _, node := range nodes {
		for _, image := range node.Status.Images {
			for _, name := range image.Names {
				if _, seen := byName[name]; !seen {
					byName[name] = newCandidate(name, image.SizeBytes)
				}
				if c := byName[name]; c != nil {
					c.nodes[node.Name] = true
				}
			}
		}
	}
	candidates := slices.DeleteFunc(slices.Collect(maps.Values(byName)), func(c *candidate) bool { return c == nil })
	slices.SortFunc(candidates, func(a, b *candidate) int {
		// Of two pause images, the older is left from before an upgrade.
		newer, _ := b.version.Compare(a.version.String())
		return cmp.Or(cmp.Compare(a.kind, b.kind), newer, cmp.Compare(a.size, b.size), cmp.Compare(a.name, b.name))
	})
	return candidates
}

// newCandidate returns nil for an image that cannot serve.
func newCandidate(name string, size int64) *candidate {
	named, err := reference.ParseNamed(name)
	if err != nil || NeedsLoopback(name) {
		return nil
	}
	c := &candidate{name: name, kind: other, version: version.MajorMinor(0, 0), size: size, nodes: map[string]bool{}}
	switch base := path.Base(named.Name()); {
	case base == loader.Program:
		// It was imported by hand.
		return nil
	case slices.Contains(strings.Split(base, "-"), "pause"):
		c.kind = pause
	case strings.HasPrefix(base, "kube-proxy"):
		c.kind = kubeProxy
	default:
		return c
	}
	if tagged, ok := named.(reference.Tagged); ok {
		if v, err := version.ParseGeneric(tagged.Tag()); err == nil {
			c.version = v
		}
	}
	return c
}

// missingOn takes a pause image, which is small, for present where a node's list is full or not there yet.
func (c *candidate) missingOn(nodes []v1.Node) []string {
	var missing []string
	for _, node := range nodes {
		unknown := listsNoImage(node) || len(node.Status.Images) >= listedImages
		if !c.nodes[node.Name] && (c.kind != pause || !unknown) {
			missing = append(missing, node.Name)
		}
	}
	return missing
}

// NeedsLoopback reports whether an image comes from a port on loopback, and so maybe through the add-on.
func NeedsLoopback(image string) bool {
	host, _, hasHost := strings.Cut(image, "/")
	address, err := netip.ParseAddrPort(host)
	return hasHost && (strings.HasPrefix(host, "localhost:") || err == nil && address.Addr().IsLoopback())
}

// CheckBaseImage is for one that a user has named.
func CheckBaseImage(image string) error {
	if _, err := reference.ParseNormalizedNamed(image); err != nil {
		return fmt.Errorf("--base-image=%q: %w", image, err)
	}
	if NeedsLoopback(image) {
		return fmt.Errorf("--base-image=%s comes from loopback, which a new node cannot reach until the add-on runs there", image)
	}
	return nil
}
