package localhostproxy

import (
	"container/list"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"
)

// server owns every socket of one Proxy. Once it has started, it is touched
// only by the loop's handlers and timers, and within loop.do.
type server struct {
	logger klog.Logger
	config Config
	tuning tuning
	loop   *loop
	budget budget

	tcp, udp  *meters
	datagrams udpMeters
	dialTime  metrics.ObserverMetric
	// Faults of the node, which would otherwise be logged for every client.
	limitLog, localErrorLog, acceptLog throttle

	targets  map[targetKey]*target
	ports    map[Socket]*port
	skipped  map[v1.Protocol]int
	rebind   timer
	released bool

	// buffer and pipe carry bytes within one event, and are empty in between.
	buffer []byte
	pipe   pipe

	conns map[*conn]struct{}
	// awaited has the connections that were open when a shutdown began, and
	// drained is closed when they have all ended. Both are nil until then.
	awaited map[*conn]struct{}
	drained chan struct{}

	// flows has every *flow, the longest idle first.
	flows       list.List
	expireFlows timer
}

// target is a Service port that at least one socket leads to.
type target struct {
	service klog.ObjectRef
	port    string
	pool
	failureLog throttle
}

func startServer(logger klog.Logger, config Config, tuning tuning) (*server, error) {
	registerMetrics()
	s := &server{
		logger:   logger,
		config:   config,
		tuning:   tuning,
		tcp:      newMeters(config.Family, v1.ProtocolTCP),
		dialTime: dialDuration.WithLabelValues(string(config.Family), string(v1.ProtocolTCP)),
		targets:  map[targetKey]*target{},
		ports:    map[Socket]*port{},
		conns:    map[*conn]struct{}{},
		// The largest UDP datagram fits.
		buffer: make([]byte, 64<<10),
	}
	if config.UDP {
		s.udp, s.datagrams = newMeters(config.Family, v1.ProtocolUDP), newUDPMeters(config.Family)
	}
	meterSkipped(config.Family, nil, nil)
	s.rebind.fire = s.retryUnboundPorts
	s.expireFlows.fire = s.closeIdleFlows

	var err error
	if s.pipe, err = openPipe(); err != nil {
		return nil, err
	}
	if s.loop, err = startLoop(); err != nil {
		s.pipe.close()
		return nil, err
	}
	return s, nil
}

func (s *server) sockets() []Socket {
	var bound []Socket
	s.loop.do(func() {
		for socket, p := range s.ports {
			if p.bound() {
				bound = append(bound, socket)
			}
		}
	})
	return bound
}

func (s *server) release() {
	s.loop.do(s.closePorts)
}

func (s *server) closePorts() {
	s.applyLayout(&layout{})
	s.released = true
}

// drain returns a channel that is closed once the connections that are open
// now have ended.
func (s *server) drain() <-chan struct{} {
	drained := s.loop.done
	s.loop.do(func() {
		if s.drained == nil {
			for _, p := range s.ports {
				p.admitWaiting()
			}
			s.drained, s.awaited = make(chan struct{}), map[*conn]struct{}{}
			for c := range s.conns {
				s.awaited[c] = struct{}{}
			}
			s.logger.V(2).Info("Waiting for open connections to end", "connections", len(s.awaited))
			if len(s.awaited) == 0 {
				close(s.drained)
			}
		}
		drained = s.drained
	})
	return drained
}

// forget is called once for each connection, when it has ended.
func (s *server) forget(c *conn) {
	delete(s.conns, c)
	s.tcp.active.Dec()
	if _, ok := s.awaited[c]; ok {
		if delete(s.awaited, c); len(s.awaited) == 0 {
			close(s.drained)
		}
	}
}

func (s *server) stop() {
	s.loop.do(func() {
		s.closePorts()
		if len(s.conns) > 0 {
			s.logger.Info("Resetting the localhost connections that are still open", "connections", len(s.conns))
		}
		for c := range s.conns {
			c.reset()
		}
		s.pipe.close()
		s.loop.stopped = true
	})
	<-s.loop.done
}
