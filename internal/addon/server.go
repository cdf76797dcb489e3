//go:build linux

package addon

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/netutil"
)

const (
	// maxServerConns for each of our two servers fits in the 64 descriptors that the relay leaves at the least.
	maxServerConns = 16
	// maxHeaderBytes leaves room for a scraper's bearer token.
	maxHeaderBytes = 16 << 10

	requestTimeout  = 5 * time.Second
	responseTimeout = 10 * time.Second
	// requestGrace is how long a connection is safe from eviction. A real client sends its request as it
	// connects. This also limits how fast a crowd can make the server accept: some 750 times a second.
	requestGrace = 20 * time.Millisecond
)

// boundedServer is an HTTP server whose clients cannot take the relay's descriptors or memory.
// With timeouts alone, a real request would wait minutes in the accept queue behind a crowd of silent
// connections. So when the server is full, it closes the connection that has kept it waiting longest.
type boundedServer struct {
	server  http.Server
	handler http.Handler

	// mu guards conns.
	mu    sync.Mutex
	conns map[net.Conn]connActivity
}

type connActivity struct {
	// answering is true while the handler runs. http.StateActive would also cover the wait for a request's body.
	answering bool
	since     time.Time
}

// connKey finds a request's net.Conn in its context.
type connKey struct{}

func newBoundedServer(handler http.Handler) *boundedServer {
	s := &boundedServer{handler: handler, conns: map[net.Conn]connActivity{}}
	s.server = http.Server{
		Handler:        http.HandlerFunc(s.answer),
		MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout:    requestTimeout,
		WriteTimeout:   responseTimeout,
		ConnState:      s.track,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, conn)
		},
	}
	// A connection then has no idle time after its answer, and the handler never waits for a request's body.
	s.server.SetKeepAlivesEnabled(false)
	return s
}

// serve returns when the listener fails or the server is closed. It closes the listener.
func (s *boundedServer) serve(listener net.Listener) error {
	return s.server.Serve(netutil.LimitListener(listener, maxServerConns))
}

func (s *boundedServer) close() {
	_ = s.server.Close()
}

func (s *boundedServer) answer(w http.ResponseWriter, request *http.Request) {
	conn := request.Context().Value(connKey{}).(net.Conn)
	s.setAnswering(conn, true)
	defer s.setAnswering(conn, false)
	s.handler.ServeHTTP(w, request)
}

func (s *boundedServer) setAnswering(conn net.Conn, answering bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns[conn] = connActivity{answering: answering, since: time.Now()}
}

// track hears of a new connection on the goroutine that accepts, so its wait delays the next accept.
func (s *boundedServer) track(conn net.Conn, state http.ConnState) {
	switch state {
	case http.StateNew:
		for wait := s.makeRoom(); wait > 0; wait = s.makeRoom() {
			time.Sleep(wait)
		}
		s.setAnswering(conn, false)
	case http.StateClosed:
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.conns, conn)
	}
}

// makeRoom evicts a connection if one more would fill the server. If it is too early for that, it returns how long to wait.
func (s *boundedServer) makeRoom() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.conns)+1 < maxServerConns {
		return 0
	}
	var oldest net.Conn
	for conn, activity := range s.conns {
		if !activity.answering && (oldest == nil || activity.since.Before(s.conns[oldest].since)) {
			oldest = conn
		}
	}
	if oldest == nil {
		return 0
	}
	wait := requestGrace - time.Since(s.conns[oldest].since)
	if wait > 0 {
		return wait
	}
	delete(s.conns, oldest)
	_ = oldest.Close()
	return 0
}
