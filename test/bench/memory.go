package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	fewNodePorts = 10
	// bystanderLabel marks the objects of this part.
	bystanderLabel = "bystander"
)

// serverKind is a way for the API server to send lists.
type serverKind struct {
	name    string
	streams bool
}

// The usual kind is last, so that the parts after this one find it.
var serverKinds = []serverKind{{"does not stream lists", false}, {"streams lists", true}}

// memoryUse is what one add-on took, in resident bytes.
type memoryUse struct {
	synced, relisted, peak uint64
	// slowestChange is the longest that a Service took to answer as a NodePort.
	slowestChange time.Duration
}

// addonMemory measures the add-on in a cluster of which it serves next to nothing.
func (b *bench) addonMemory(ctx context.Context) (err error) {
	node, err := b.cluster.AddNode(ctx, cluster.NodeConfig{Name: "memory", Stack: cluster.IPv4Only})
	if err != nil {
		return err
	}
	services := sizeAt(b.scale).services
	defer func() { err = errors.Join(err, node.Close(), b.deleteBystanders(ctx, services)) }()
	pod, err := node.AddPod(ctx, cluster.PodConfig{Name: "memory-pod"})
	if err != nil {
		return err
	}
	listener, err := pod.Listen("tcp", fmt.Sprint(":", load.Port))
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	go greet(listener, 0)
	progress("Creating %d Services", services)
	if err := b.createBystanders(ctx, services, pod.IPv4()); err != nil {
		return err
	}

	mib := func(bytes uint64) string { return fmt.Sprintf("%d MiB", bytes>>20) }
	rows := [][]string{{"the API server", "after the first sync", "after an API server restart", "at the peak"}}
	for round, kind := range serverKinds {
		use, err := b.measureMemory(ctx, node, pod.IPv4(), kind, round)
		if err != nil {
			return fmt.Errorf("with an API server that %s: %w", kind.name, err)
		}
		rows = append(rows, []string{kind.name, mib(use.synced), mib(use.relisted), mib(use.peak)})
		where := ", where the API server " + kind.name
		b.report.judge("the add-on holds 100 MiB"+where, mib(use.synced), use.synced <= 100<<20)
		b.report.judge("the add-on holds 150 MiB at its peak"+where, mib(use.peak), use.peak <= 150<<20)
		b.report.judge("a Service that turns into a NodePort answers within a second"+where,
			use.slowestChange.Round(time.Millisecond).String(), use.slowestChange <= time.Second)
	}
	b.report.paragraph("## The add-on's memory")
	caption := fmt.Sprintf("%d Services of 10 to 20 endpoints, %d of them NodePorts.", services, fewNodePorts)
	b.report.table(caption+" Memory is resident, the program's own pages included.", rows)
	return nil
}

// measureMemory runs a new add-on. Each round has Services of its own to turn into NodePorts.
func (b *bench) measureMemory(ctx context.Context, node *cluster.Node, pod netip.Addr, kind serverKind, round int) (memoryUse, error) {
	first, second, late := fewNodePorts+2*round, fewNodePorts+2*round+1, sizeAt(b.scale).services+round
	if err := b.restartAPIServer(ctx, kind); err != nil {
		return memoryUse{}, err
	}
	addon, err := startAddon(ctx, b.cluster, node)
	if err != nil {
		return memoryUse{}, err
	}
	defer addon.Kill()
	before, beforeErr := b.turnIntoNodePort(ctx, node, first)
	synced, syncedErr := statusOf(addon.Process)
	restartErr := b.restartAPIServer(ctx, kind)
	if err := errors.Join(beforeErr, syncedErr, restartErr); err != nil {
		return memoryUse{}, err
	}
	// Only an add-on that has listed both kinds anew can serve this.
	if err := create(ctx, b.cluster, bystander(late), newSlice(bystander(late), node.Name, []netip.Addr{pod})); err != nil {
		return memoryUse{}, err
	}
	_, relistErr := b.turnIntoNodePort(ctx, node, late)
	after, afterErr := b.turnIntoNodePort(ctx, node, second)
	final, finalErr := statusOf(addon.Process)
	use := memoryUse{synced: synced.VmRSS, relisted: final.VmRSS, peak: final.VmHWM, slowestChange: max(before, after)}
	return use, errors.Join(relistErr, afterErr, finalErr)
}

// restartAPIServer checks that the gate took effect, or both rounds could measure the same kind.
func (b *bench) restartAPIServer(ctx context.Context, kind serverKind) error {
	progress("Restarting the API server as one that %s", kind.name)
	b.cluster.StopAPIServer()
	if err := b.cluster.StartAPIServer(ctx, fmt.Sprint("--feature-gates=WatchList=", kind.streams)); err != nil {
		return err
	}
	stream, err := b.cluster.Client.CoreV1().Namespaces().Watch(ctx, metav1.ListOptions{
		SendInitialEvents: new(true), ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan, AllowWatchBookmarks: true,
	})
	if !kind.streams && apierrors.IsInvalid(err) {
		return nil
	}
	if err != nil {
		return err
	}
	stream.Stop()
	if !kind.streams {
		return errors.New("the API server streams lists with WatchList off")
	}
	return nil
}

func statusOf(process *cluster.Process) (procfs.ProcStatus, error) {
	proc, err := procfs.NewProc(process.PID())
	if err != nil {
		return procfs.ProcStatus{}, err
	}
	return proc.NewStatus()
}

func bystander(i int) *v1.Service {
	nodePort := 0
	if i < fewNodePorts {
		nodePort = firstNodePort + i
	}
	service := newService(fmt.Sprint("bystander-", i), nodePort, v1.ProtocolTCP)
	service.Labels = map[string]string{bystanderLabel: "", "app.kubernetes.io/name": service.Name}
	return service
}

// createBystanders gives the endpoints all that the EndpointSlice controller would. Only the first of each is ready.
func (b *bench) createBystanders(ctx context.Context, count int, pod netip.Addr) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i := range count {
		group.Go(func() error {
			addresses := []netip.Addr{pod}
			for j := range 9 + i%11 {
				addresses = append(addresses, netip.AddrFrom4([4]byte{10, byte(100 + j), byte(i >> 8), byte(i)}))
			}
			slice := newSlice(bystander(i), "memory", addresses)
			for j := range slice.Endpoints {
				e := &slice.Endpoints[j]
				e.Conditions = discoveryv1.EndpointConditions{Ready: new(j == 0), Serving: new(j == 0), Terminating: new(false)}
				e.NodeName, e.Zone = new(fmt.Sprintf("worker-%04d.cluster.internal", (i+j)%1000)), new("zone-a")
				e.TargetRef = &v1.ObjectReference{Kind: "Pod", Namespace: namespace, Name: fmt.Sprintf("bystander-%d-7d9f8c6b5d-%05d", i, j), UID: uuid.NewUUID()}
			}
			return create(ctx, b.cluster, bystander(i), slice)
		})
	}
	return group.Wait()
}

func (b *bench) deleteBystanders(ctx context.Context, count int) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i := range count + len(serverKinds) {
		group.Go(func() error { return remove(ctx, b.cluster, bystander(i).Name) })
	}
	return group.Wait()
}

// turnIntoNodePort returns how long it took from before the request to the first answer.
func (b *bench) turnIntoNodePort(ctx context.Context, node *cluster.Node, i int) (time.Duration, error) {
	start := time.Now()
	service, err := b.cluster.Client.CoreV1().Services(namespace).Patch(ctx, bystander(i).Name, types.MergePatchType, []byte(`{"spec":{"type":"NodePort"}}`), metav1.PatchOptions{})
	if err != nil {
		return 0, err
	}
	err = wait.PollUntilContextTimeout(ctx, 5*time.Millisecond, 5*time.Minute, true, func(ctx context.Context) (bool, error) {
		_, err := askTeam(ctx, node, loopback(int(service.Spec.Ports[0].NodePort)).String())
		return err == nil, nil
	})
	return time.Since(start), err
}
