//go:build pins

package main

// The type check reads the sources of everything that the touched packages and
// their tests import. Nothing builds this file: it makes "go mod tidy" keep the
// modules that hold them.
import (
	_ "github.com/google/go-cmp/cmp"
	_ "github.com/lithammer/dedent"
	_ "github.com/stretchr/testify/assert"
	_ "github.com/stretchr/testify/require"
	_ "k8s.io/kubernetes/cmd/kube-proxy/app"
	_ "k8s.io/kubernetes/test/e2e/network"
)
