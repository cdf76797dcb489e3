// Package buildinfo tells what a binary was built from, with or without linker flags.
package buildinfo

import "runtime/debug"

// version is set by release builds, with the linker's -X.
var version string

// Version returns this project's version, or "devel" if the build has none.
func Version() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

// Kubernetes returns the version of k8s.io/kubernetes that is linked in, or
// "v0.0.0" if the build does not say.
func Kubernetes() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, module := range info.Deps {
			if module.Path == "k8s.io/kubernetes" {
				return module.Version
			}
		}
	}
	return "v0.0.0"
}
