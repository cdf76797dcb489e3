// Package install puts the add-on on a cluster, and takes it off.
//
// It keeps no record of its steps. Each one can be repeated, and nothing that a pod may
// need is deleted until no pod does. So an interrupted run is finished by the next.
package install

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/metadata"

	"github.com/localhostproxy/localhostproxy/internal/plugin/archive"
	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
	"github.com/localhostproxy/localhostproxy/internal/plugin/preflight"
)

// Options say what to install.
type Options struct {
	// Images are an archive's. With none, the pods run the image that the values name.
	Images map[string]archive.Image
	// Arches are those to carry. Empty means all of Images.
	Arches []string
	// BaseImage is found from the nodes if it is empty.
	BaseImage string
	Values    manifest.Values
	// ReuseValues takes the last install's in place of Values.
	ReuseValues bool
	// AllowKubeProxy goes on although kube-proxy would keep clients away.
	AllowKubeProxy bool
}

// Installer works on one cluster.
type Installer struct {
	*fleet.Cluster
	dynamic  dynamic.Interface
	metadata metadata.Interface
	progress io.Writer
	// patience is how long a wait may make no progress.
	patience time.Duration
}

// New returns an Installer that tells of its steps on progress.
func New(cluster *fleet.Cluster, progress io.Writer, patience time.Duration) (*Installer, error) {
	dynamicClient, dynamicErr := dynamic.NewForConfig(cluster.Config)
	metadataClient, metadataErr := metadata.NewForConfig(cluster.Config)
	in := &Installer{Cluster: cluster, dynamic: dynamicClient, metadata: metadataClient, progress: progress, patience: patience}
	return in, errors.Join(dynamicErr, metadataErr)
}

func (in *Installer) say(format string, args ...any) {
	_, _ = fmt.Fprintf(in.progress, format+"\n", args...)
}

// Install returns what the nodes that it has served say in the end.
func (in *Installer) Install(ctx context.Context, o Options) (fleet.Survey, error) {
	if err := preflight.Rights(ctx, in.Client, installRights(in.Namespace)); err != nil {
		return fleet.Survey{}, err
	}
	p, err := in.plan(ctx, o)
	if err != nil {
		return fleet.Survey{}, err
	}
	if err := in.check(ctx, p, o); err != nil {
		return fleet.Survey{}, fmt.Errorf("%w\nNothing was changed", err)
	}
	if err := in.carryOut(ctx, p); err != nil {
		return fleet.Survey{}, fmt.Errorf("%w\nAny old pod that is ready goes on serving. Run the command again to continue", err)
	}
	return in.awaitServing(ctx, p, o.AllowKubeProxy)
}

// DryRun returns the objects that Install would make, and only reads the cluster.
func (in *Installer) DryRun(ctx context.Context, o Options) (*manifest.Manifest, error) {
	p, err := in.plan(ctx, o)
	if err != nil {
		return nil, err
	}
	return p.Manifest, in.checkKubeProxy(ctx, p, true)
}

func (in *Installer) carryOut(ctx context.Context, p *plan) error {
	// Failed installs must not pile up in etcd.
	if err := in.pruneParts(ctx, p); err != nil {
		return err
	}
	for _, object := range p.Others {
		if err := in.apply(ctx, object, nil); err != nil {
			return err
		}
	}
	if err := in.upload(ctx, p); err != nil {
		return err
	}
	for _, stage := range p.stages() {
		if err := in.rollOut(ctx, stage, p.values); err != nil {
			return err
		}
	}
	if err := in.pruneObjects(ctx, p); err != nil {
		return err
	}
	if err := in.awaitDepartures(ctx); err != nil {
		return err
	}
	return in.pruneParts(ctx, p)
}

// rollOut changes each DaemonSet before it waits for any, so that a broken node holds up only its own.
func (in *Installer) rollOut(ctx context.Context, daemonSets []manifest.DaemonSet, values manifest.Values) error {
	for _, daemonSet := range daemonSets {
		if err := in.replace(ctx, daemonSet, values, nil); err != nil {
			return err
		}
	}
	for _, daemonSet := range daemonSets {
		if err := in.awaitRollout(ctx, daemonSet.Name); err != nil {
			return err
		}
	}
	return nil
}
