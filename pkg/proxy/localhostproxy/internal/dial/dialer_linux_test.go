package dial

import (
	"math"
	"testing"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
)

func TestWaitingClientsAreBoundedWhereDescriptorsAndMemoryArePlentiful(t *testing.T) {
	if math.MaxInt == math.MaxInt32 {
		t.Skip("memory is never that plentiful")
	}
	const free, most = 1 << 20, 16384
	d := &Dialer{Descriptors: &share.Ledger{}, Memory: share.NewBudget(math.MaxInt)}
	service, waiting := link.Service{Name: "web"}, 0
	for waiting < free && d.Crowded(service, free) == nil {
		d.Descriptors.Add(service, share.Amount{Waiting: 1})
		waiting++
	}
	if waiting != most {
		t.Errorf("waiting clients got %d descriptors, want %d", waiting, most)
	}
}
