//go:build linux

package kubeproxy

import (
	"context"
	"fmt"
	"time"

	"github.com/fsnotify/fsnotify"
	v1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/proxy/conntrack"
	"k8s.io/kubernetes/pkg/util/filesystem"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhosthook"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostprovider"
)

// conntrackRetry stands in for the next sync of the rules, which we do not see.
const conntrackRetry = 10 * time.Second

// run is kube-proxy's life with the gate on.
func run(ctx context.Context, opts *options) error {
	fatal := make(chan error, 1)
	fail := func(err error) {
		select {
		case fatal <- err:
		default:
		}
	}
	if err := watchConfigFile(ctx, opts.configFile, fail); err != nil {
		return err
	}

	removeOtherModesRules(ctx, opts.config.Mode)
	s, err := newServer(ctx, opts)
	if err != nil {
		return err
	}
	// With --init-only there are no hooks, as in a proxier that the patch has changed.
	hooks, reconcilers := map[v1.IPFamily]*localhosthook.Hook{}, map[v1.IPFamily]localhostprovider.Reconciler{}
	for _, family := range s.families {
		if opts.initOnly {
			break
		}
		if hooks[family], err = opts.localhost.Start(ctx, family, s.NodeName, s.Recorder); err != nil {
			return err
		}
		if proxy := hooks[family].Proxy(); proxy != nil {
			reconcilers[family] = proxy
		}
	}
	// The proxier writes no rule before the provider has passed it an event.
	var provider *localhostprovider.Provider
	rules, err := s.newBackend(ctx, opts, hooks, func(family v1.IPFamily) []uint16 { return provider.TCPNodePorts(family) })
	if err != nil || opts.initOnly {
		return err
	}
	provider = localhostprovider.New(localhostprovider.Config{NodeName: s.NodeName, Reconcilers: reconcilers, Rules: rules.proxier})
	s.Proxier = provider
	if err := s.takeOverNode(ctx, fail); err != nil {
		return err
	}

	// Kubernetes' server cannot be stopped. It and its helpers end with the process.
	go provider.Run(ctx)
	go func() { fail(s.Run(ctx)) }()
	go func() {
		<-provider.Synced()
		<-rules.loopbackNATGone
		for !hooks[v1.IPv4Protocol].ClearKernelFlows(conntrack.New()) {
			time.Sleep(conntrackRetry)
		}
	}()
	return opts.localhost.Run(ctx, func() error { return <-fatal })
}

// watchConfigFile calls fail on the changes that make stock kube-proxy exit.
func watchConfigFile(ctx context.Context, path string, fail func(error)) error {
	if path == "" {
		return nil
	}
	watcher := filesystem.NewFsnotifyWatcher()
	err := watcher.Init(func(event fsnotify.Event) {
		if event.Op&(fsnotify.Write|fsnotify.Rename) != 0 {
			fail(fmt.Errorf("the configuration file was updated, and takes a restart to apply: %s", path))
		}
	}, fail)
	if err == nil {
		err = watcher.AddWatch(path)
	}
	if err != nil {
		return fmt.Errorf("watching %s: %w", path, err)
	}
	watcher.Run(ctx)
	return nil
}
