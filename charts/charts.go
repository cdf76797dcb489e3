// Package charts gives the kubectl plugin the add-on's chart.
package charts

import "embed"

// Files has the directory localhost-nodeport-proxy.
//
//go:embed all:localhost-nodeport-proxy
var Files embed.FS
