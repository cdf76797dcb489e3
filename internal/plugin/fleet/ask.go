package fleet

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
)

// ask returns what a pod's "status -o json" prints.
func (c *Cluster) ask(ctx context.Context, pod v1.Pod, timeout time.Duration) (json.RawMessage, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer in %s", timeout))
	defer cancel()
	// The executor would log each stream that the timeout cuts.
	ctx = logr.NewContext(ctx, logr.Discard())
	var stdout, stderr bytes.Buffer
	// The executor does not heed ctx while it waits for the server's first reply.
	ended := make(chan error, 1)
	go func() { ended <- c.exec(ctx, pod, remotecommand.StreamOptions{Stdout: &stdout, Stderr: &stderr}) }()
	var err error
	select {
	case err = <-ended:
	case <-ctx.Done():
	}
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case json.Valid(stdout.Bytes()):
		// It exits with 1 for any fault of a port.
		return stdout.Bytes(), nil
	case stderr.Len() > 0:
		return nil, errors.New(stderr.String())
	case err != nil:
		return nil, err
	}
	return nil, errors.New("its answer is not JSON")
}

func (c *Cluster) exec(ctx context.Context, pod v1.Pod, streams remotecommand.StreamOptions) error {
	container := proxyContainer(pod)
	options := &v1.PodExecOptions{Container: container.Name, Command: statusCommand(container), Stdout: true, Stderr: true}
	url := c.Client.CoreV1().RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).
		SubResource("exec").VersionedParams(options, scheme.ParameterCodec).URL()
	webSocket, err := remotecommand.NewWebSocketExecutor(c.Config, http.MethodGet, url.String())
	if err != nil {
		return err
	}
	spdy, err := remotecommand.NewSPDYExecutor(c.Config, http.MethodPost, url)
	if err != nil {
		return err
	}
	// As in kubectl: older servers know only SPDY, and some proxies only WebSockets.
	executor, err := remotecommand.NewFallbackExecutor(webSocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, streams)
}

// proxyContainer passes over any sidecar that was put first.
func proxyContainer(pod v1.Pod) v1.Container {
	for _, container := range pod.Spec.Containers {
		if container.Name == "proxy" {
			return container
		}
	}
	return pod.Spec.Containers[0]
}

func statusCommand(container v1.Container) []string {
	command := []string{"/" + manifest.Name, "status", "--output=json"}
	if len(container.Command) > 0 {
		command[0] = container.Command[0]
	}
	for _, arg := range container.Args {
		if strings.HasPrefix(arg, "--probe-socket=") {
			command = append(command, arg)
		}
	}
	return command
}
