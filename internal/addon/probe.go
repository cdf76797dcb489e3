//go:build linux

package addon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"strings"
	"time"
)

// probe is a value of --probe.
type probe string

const (
	probeReady probe = "ready"
	probeLive  probe = "live"
	// probeStarted waits for probeReady. The kubelet makes a Warning Event of each
	// failure, and a process of each try, so a good start should take just one.
	probeStarted probe = "started"
)

const (
	probeTimeout = 5 * time.Second
	startTimeout = 45 * time.Second
	startPoll    = 100 * time.Millisecond
)

// answer gives the body of a response, or why the process fails a probe.
type answer func() ([]byte, error)

// serveProbes serves each answer under its name, on a Unix socket. During a rollout two pods share the
// host's network, so on a TCP port the old one would answer for the new. With no path it serves nothing.
func serveProbes(path string, answers map[string]answer) (*boundedServer, error) {
	mux := http.NewServeMux()
	for route, answer := range answers {
		mux.HandleFunc("/"+route, func(w http.ResponseWriter, _ *http.Request) {
			if body, err := answer(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
			} else {
				_, _ = w.Write(body)
			}
		})
	}
	server := newBoundedServer(mux)
	if path == "" {
		return server, nil
	}
	removeStaleSocket(path)
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, fmt.Errorf("--probe-socket: %w", err)
	}
	// This ends when the server is closed.
	go func() { _ = server.serve(listener) }()
	return server, nil
}

// removeStaleSocket clears what a killed container left in its pod's volume.
// It leaves other files, and a socket that still answers, for Listen to report.
func removeStaleSocket(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return
	}
	if conn, err := net.Dial("unix", path); err == nil {
		_ = conn.Close()
	} else {
		_ = os.Remove(path)
	}
}

// runProbe returns an error that says why the process at path fails a probe.
func runProbe(ctx context.Context, path string, probe probe) error {
	switch {
	case probe != probeReady && probe != probeLive && probe != probeStarted:
		return fmt.Errorf("--probe=%q is neither ready nor live nor started", probe)
	case path == "":
		return errors.New("--probe needs --probe-socket")
	case probe == probeStarted:
		return awaitReady(ctx, path, startTimeout)
	default:
		return askProbe(ctx, path, probe)
	}
}

// awaitReady returns the last answer. At first there may not even be a socket.
func awaitReady(ctx context.Context, path string, timeout time.Duration) error {
	for deadline := time.Now().Add(timeout); ; time.Sleep(startPoll) {
		if err := askProbe(ctx, path, probeReady); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

func askProbe(ctx context.Context, path string, probe probe) error {
	if _, err := ask(ctx, path, string(probe)); err != nil {
		return fmt.Errorf("not %s: %w", probe, err)
	}
	return nil
}

func ask(ctx context.Context, path, route string) ([]byte, error) {
	client := http.Client{Timeout: probeTimeout, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://probe/"+route, nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return nil, errors.New(strings.TrimSpace(string(body)))
	}
	return body, err
}
