package localhostproxy

import (
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
)

// defaultStreamMemory is for a process whose memory has no limit.
const defaultStreamMemory = 256 << 20

// streamMemory belongs to the process, so all its proxies share it.
var streamMemory = share.NewBudget(defaultStreamMemory)

// SetStreamMemory says how many bytes the TCP streams of every Proxy may hold together,
// the kernel's buffers included. That is 256 MiB unless this is called.
func SetStreamMemory(bytes int) {
	streamMemory.SetLimit(bytes)
}
