package install

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
	"github.com/localhostproxy/localhostproxy/internal/plugin/preflight"
)

const helmReleaseAnnotation = "meta.helm.sh/release-name"

// Uninstall deletes every object of the chart's kinds that has the add-on's label.
func (in *Installer) Uninstall(ctx context.Context) error {
	if err := preflight.Rights(ctx, in.Client, uninstallRights(in.Namespace)); err != nil {
		return err
	}
	total, releases := 0, sets.New[string]()
	for _, k := range kinds {
		objects, err := in.list(ctx, k, manifest.Selector)
		if err != nil {
			return err
		}
		for _, object := range objects {
			releases.Insert(object.Annotations[helmReleaseAnnotation])
			if err := in.delete(ctx, k, object.Name); err != nil {
				return err
			}
		}
		total += len(objects)
		// They come first, so that their pods keep their rights while they drain.
		if k == daemonSets {
			if err := in.awaitDepartures(ctx); err != nil {
				return fmt.Errorf("%w\nRun the command again to continue", err)
			}
		}
	}

	// A release of another name may have other charts too.
	for _, name := range sets.List(releases.Delete("", manifest.Name)) {
		in.say("The Helm release %s had the add-on, and would bring it back at its next upgrade", fleet.Line(name))
	}
	records, err := in.list(ctx, secrets, "owner=helm,name="+manifest.Name)
	if err != nil {
		return err
	}
	for _, record := range records {
		if err := in.delete(ctx, secrets, record.Name); err != nil {
			return err
		}
	}
	in.say("The add-on is gone from %s. Objects deleted: %d", in.Namespace, total+len(records))
	return nil
}
