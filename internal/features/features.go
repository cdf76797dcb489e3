// Package features adds this project's feature gates to Kubernetes' default set.
package features

import (
	"k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/version"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/component-base/featuregate"
)

const (
	// LocalhostNodePortUserspaceProxy serves TCP NodePorts on loopback from
	// userspace, in every mode and without route_localnet.
	LocalhostNodePortUserspaceProxy featuregate.Feature = "LocalhostNodePortUserspaceProxy"
	// LocalhostNodePortUDPProxy does the same for UDP.
	LocalhostNodePortUDPProxy featuregate.Feature = "LocalhostNodePortUDPProxy"
)

func init() {
	alpha := featuregate.VersionedSpecs{{Version: version.MajorMinor(1, 37), PreRelease: featuregate.Alpha}}
	gates := utilfeature.DefaultMutableFeatureGate
	runtime.Must(gates.AddVersioned(map[featuregate.Feature]featuregate.VersionedSpecs{
		LocalhostNodePortUserspaceProxy: alpha,
		LocalhostNodePortUDPProxy:       alpha,
	}))
	runtime.Must(gates.AddDependencies(map[featuregate.Feature][]featuregate.Feature{
		LocalhostNodePortUDPProxy: {LocalhostNodePortUserspaceProxy},
	}))
}
