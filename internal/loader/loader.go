// Package loader has what the kubectl plugin and the add-on's init container agree on.
//
// The add-on's image cannot be pulled before the add-on runs, so the plugin carries the
// image's layer to the nodes in ConfigMaps, and the pod starts in an image that is
// already there. Nothing in that image is run. The init container has two stages:
//
//   - join fits one ConfigMap, as no ordinary Go program does. It puts unpack together.
//   - unpack checks every part, and writes the program to a volume of the pod.
package loader

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
)

// Program is the add-on's file in its image's first layer.
const Program = "localhost-nodeport-proxy"

// PartName returns the name of the ConfigMap that holds a part.
func PartName(content []byte) string {
	sum := sha256.Sum256(content)
	return Program + "-" + hex.EncodeToString(sum[:8])
}

// Intact reports whether a ConfigMap has the content that it was named for. One that
// replaces a damaged ConfigMap has a suffix.
func Intact(name string, content []byte) bool {
	return strings.HasPrefix(name, PartName(content))
}
