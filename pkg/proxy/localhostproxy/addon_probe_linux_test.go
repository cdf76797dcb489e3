package localhostproxy

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestProbeTellsEndpointsApartAndCompletesNoHandshake(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family)
		good := f.pod("good")
		probe := func(p pod) error {
			_, err := Probe(t.Context(), p.addr, func(int) error { return nil })
			return err
		}
		for range 50 {
			check(t, probe(good))
		}
		wantError(t, "a pod that refuses", probe(f.refusingPod()), unix.ECONNREFUSED)
		wantError(t, "a silent pod", probe(f.silentPod()), unix.ETIMEDOUT)
		wantEqual(t, "connections that the pod accepted", 0, good.clients.Load())
	})
}
