package localhostproxy

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestProbeTellsEndpointsApartAndCompletesNoHandshake(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family)
		good := f.pod("good")
		for range 50 {
			check(t, Probe(t.Context(), good.addr, nil))
		}
		wantError(t, "a pod that refuses", Probe(t.Context(), f.refusingPod().addr, nil), unix.ECONNREFUSED)
		wantError(t, "a silent pod", Probe(t.Context(), f.silentPod().addr, nil), unix.ETIMEDOUT)
		wantEqual(t, "connections that the pod accepted", 0, good.clients.Load())
	})
}
