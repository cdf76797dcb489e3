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

const probeTimeout = 5 * time.Second

// probeServer answers probes on a Unix socket. During a rollout two pods share
// the host's network, so on a TCP port the old one would answer for the new.
type probeServer struct {
	server http.Server
}

// serveProbes serves each check under its name. With no path it serves nothing.
func serveProbes(path string, checks map[string]func() error) (*probeServer, error) {
	mux := http.NewServeMux()
	for probe, check := range checks {
		mux.HandleFunc("/"+probe, func(w http.ResponseWriter, _ *http.Request) {
			if err := check(); err != nil {
				http.Error(w, err.Error(), http.StatusServiceUnavailable)
			}
		})
	}
	p := &probeServer{server: http.Server{Handler: mux, ReadHeaderTimeout: probeTimeout}}
	if path == "" {
		return p, nil
	}
	removeStaleSocket(path)
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, fmt.Errorf("--probe-socket: %w", err)
	}
	// Serve returns when the server is closed.
	go func() { _ = p.server.Serve(listener) }()
	return p, nil
}

func (p *probeServer) close() {
	_ = p.server.Close()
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

// askProbe returns an error that says why the process at path fails a probe.
func askProbe(ctx context.Context, path, probe string) error {
	if probe != "ready" && probe != "live" {
		return fmt.Errorf("--probe=%q is neither ready nor live", probe)
	}
	if path == "" {
		return errors.New("--probe needs --probe-socket")
	}
	client := http.Client{Timeout: probeTimeout, Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://probe/"+probe, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return fmt.Errorf("not %s: %w", probe, errors.Unwrap(err))
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(response.Body)
		return fmt.Errorf("not %s: %s", probe, strings.TrimSpace(string(reason)))
	}
	return nil
}
