//go:build linux

package addon

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	plainRequest = "GET /live HTTP/1.1\r\nHost: test\r\n\r\n"
	// patience only ends a test that would hang.
	patience = time.Minute
)

// countingListener counts the connections that it has accepted.
type countingListener struct {
	net.Listener
	accepted atomic.Int32
}

func (l *countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.accepted.Add(1)
	}
	return conn, err
}

func serveOnLoopback(t *testing.T, server *boundedServer) *countingListener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	counting := &countingListener{Listener: listener}
	go func() { _ = server.serve(counting) }()
	t.Cleanup(server.close)
	return counting
}

func send(t *testing.T, addr net.Addr, text string) net.Conn {
	t.Helper()
	conn, err := net.Dial(addr.Network(), addr.String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(conn, text)
	require.NoError(t, err)
	return conn
}

func requireStatus(t *testing.T, conn net.Conn, want int) {
	t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	require.NoError(t, err)
	require.Equal(t, want, response.StatusCode)
}

func requireClosedByServer(t *testing.T, conn net.Conn) {
	t.Helper()
	_, err := io.Copy(io.Discard, conn)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
}

func paddedRequest(padding int) string {
	return "GET /live HTTP/1.1\r\nHost: test\r\nPadding: " + strings.Repeat("x", padding) + "\r\n\r\n"
}

func TestCrowdGivesWayToARealRequest(t *testing.T) {
	for name, text := range map[string]string{
		"silent":            "",
		"unfinished header": "GET /live HTTP/1.1\r\nHost: te",
		"unfinished body":   "POST /live HTTP/1.1\r\nHost: test\r\nContent-Length: 100\r\n\r\nx",
		"answered":          plainRequest,
	} {
		t.Run(name, func(t *testing.T) {
			// The answer overflows net/http's buffers, as the metrics do.
			server := newBoundedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				_, _ = w.Write(make([]byte, 8<<10))
			}))
			// Only eviction can make room now.
			server.server.ReadTimeout = 0
			addr := serveOnLoopback(t, server).Addr()
			var crowd []net.Conn
			for range 100 {
				crowd = append(crowd, send(t, addr, text))
			}
			requireStatus(t, send(t, addr, plainRequest), http.StatusOK)
			requireClosedByServer(t, crowd[0])
		})
	}
}

func TestRequestsBeyondTheLimitWaitAndNoneIsCutOff(t *testing.T) {
	var answering atomic.Int32
	release := make(chan struct{})
	listener := serveOnLoopback(t, newBoundedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		answering.Add(1)
		<-release
	})))
	var clients []net.Conn
	for i := range int32(maxServerConns) {
		clients = append(clients, send(t, listener.Addr(), plainRequest))
		require.Eventually(t, func() bool { return answering.Load() > i }, patience, time.Millisecond)
	}
	clients = append(clients, send(t, listener.Addr(), plainRequest))
	require.Never(t, func() bool { return listener.accepted.Load() > maxServerConns }, 10*requestGrace, time.Millisecond)
	close(release)
	for _, client := range clients {
		requireStatus(t, client, http.StatusOK)
	}
}

func TestLoneSilentClientIsClosed(t *testing.T) {
	t.Parallel()
	addr := serveOnLoopback(t, newBoundedServer(http.NotFoundHandler())).Addr()
	requireClosedByServer(t, send(t, addr, ""))
}

func TestClientThatNeverReadsIsGivenUp(t *testing.T) {
	t.Parallel()
	failed := make(chan error, 1)
	addr := serveOnLoopback(t, newBoundedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		var err error
		for err == nil {
			_, err = w.Write(make([]byte, 64<<10))
		}
		failed <- err
	}))).Addr()
	send(t, addr, plainRequest)
	select {
	case err := <-failed:
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	case <-time.After(patience):
		t.Fatal("the handler is still writing")
	}
}

func TestProbeSocketLimitsHeaders(t *testing.T) {
	addr := &net.UnixAddr{Net: "unix", Name: filepath.Join(t.TempDir(), "socket")}
	server, err := serveProbes(addr.Name, map[string]answer{"live": func() ([]byte, error) { return nil, nil }})
	require.NoError(t, err)
	defer server.close()
	requireStatus(t, send(t, addr, paddedRequest(15<<10)), http.StatusOK)
	// net/http reads 4 KiB beyond the limit.
	requireStatus(t, send(t, addr, paddedRequest(20<<10)), http.StatusRequestHeaderFieldsTooLarge)
}

// The tests above show that these take effect, and wait far longer for that.
func TestTimeoutsAreAsDocumented(t *testing.T) {
	server := &newBoundedServer(http.NotFoundHandler()).server
	require.Equal(t, 5*time.Second, server.ReadTimeout)
	require.Equal(t, 10*time.Second, server.WriteTimeout)
}
