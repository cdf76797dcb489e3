package udp

import (
	"bytes"
	"os"
	"time"
)

const (
	// streamAge is when conntrack takes a flow that has had a reply for a stream.
	streamAge = 2 * time.Second
	// timeoutsAge is how long the node's settings are taken to stay the same.
	timeoutsAge = time.Second
)

// Timeouts end a flow that has carried nothing either way.
type Timeouts struct {
	// Stream is for one that has had a reply, and was in use for streamAge or more.
	Brief, Stream time.Duration
}

// ConntrackTimeouts returns those that end a flow on the kernel path, and that
// kube-proxy's flags set. For one that cannot be read, it returns the last.
func ConntrackTimeouts(last Timeouts) Timeouts {
	return Timeouts{
		Brief:  readTimeout("nf_conntrack_udp_timeout", last.Brief),
		Stream: readTimeout("nf_conntrack_udp_timeout_stream", last.Stream),
	}
}

func readTimeout(sysctl string, last time.Duration) time.Duration {
	text, _ := os.ReadFile("/proc/sys/net/netfilter/" + sysctl)
	timeout, err := time.ParseDuration(string(bytes.TrimSpace(text)) + "s")
	if err != nil {
		return last
	}
	return max(timeout, time.Second)
}

// timeLeft returns how much longer a flow may be idle. It needs the lock.
func (s *Server) timeLeft(f *flow) time.Duration {
	now := s.config.Clock.Now()
	if now.Sub(s.timeoutsRead) >= timeoutsAge {
		s.timeouts = s.config.Timeouts(s.timeouts)
		s.timeoutsRead = now
	}
	timeout := s.timeouts.Brief
	if f.replied && f.lastUsed.Sub(f.began) >= streamAge {
		timeout = s.timeouts.Stream
	}
	return timeout - now.Sub(f.lastUsed)
}

// scheduleExpiry needs the lock.
func (s *Server) scheduleExpiry(f *flow, left time.Duration) {
	// The flow may turn into a stream meanwhile.
	f.expiry = s.config.Clock.AfterFunc(min(left, s.timeouts.Stream), func() {
		detached := s.expireIfIdle(f)
		closeAll(detached)
	})
}

func (s *Server) expireIfIdle(f *flow) (detached []*flowSocket) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.flows[f.source()] != f {
		return nil
	}
	left := s.timeLeft(f)
	if s.paused {
		left = max(left, time.Second)
	}
	if left > 0 {
		s.scheduleExpiry(f, left)
		return nil
	}
	return s.remove(f)
}
