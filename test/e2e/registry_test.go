//go:build linux

package e2e

func registrySpecs(f *fixture) {}
