// Command soak sends verified traffic through our kube-proxy or the add-on while endpoints,
// Services and the API server come and go, pods die and return, and other Services misbehave.
// Run it with "make soak".
//
// It fails if a byte is wrong, if a stream ends untruthfully or for no reason,
// if the proxy leaks, or if too little happened to tell. The seed fixes each
// client's traffic and the order of the disruptions, but not their timing.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// patience bounds every wait. It covers client-go's longest back-off.
const patience = 90 * time.Second

// soak is one run.
type soak struct {
	cluster *cluster.Cluster
	node    *cluster.Node
	proxy   *cluster.Process
	// addon is set if proxy is the add-on, which rollouts replace.
	addon bool
	seed  uint64
	tally tally
	// servedBy maps the ID of an exchange in progress to its *endpoint.
	servedBy sync.Map
	// deletions counts the times that the recreated Service's port has closed.
	deletions atomic.Int64
	// killEdges grows as a kill begins and as it ends, and so is odd during one.
	killEdges     atomic.Int64
	apiServerDown atomic.Bool
	mortal        *mortalServer

	// The fields below belong to the goroutine that disrupts.
	random    *rand.Rand
	endpoints []*endpoint
	sparePods []*cluster.Pod
}

func main() {
	duration := flag.Duration("duration", 2*time.Minute, "how long to go on; every kind of disruption happens even if that takes longer")
	seed := flag.Uint64("seed", 1, "seed of the traffic and the disruptions")
	binary := flag.String("kube-proxy", cluster.OurKubeProxy, "kube-proxy to test")
	mode := flag.String("mode", "nftables", "proxy mode")
	args := flag.String("args", "--feature-gates=LocalhostNodePortUserspaceProxy=true,LocalhostNodePortUDPProxy=true", "kube-proxy's flags")
	addon := flag.Bool("addon", false, "test the add-on in place of a kube-proxy, and roll it out again and again")
	flag.Parse()
	if flag.NArg() > 0 || *duration <= 0 {
		fmt.Fprintln(os.Stderr, "error: soak takes only flags, and a -duration above 0")
		os.Exit(2)
	}
	cluster.Isolate()
	s := &soak{addon: *addon, seed: *seed, random: rand.New(rand.NewPCG(*seed, 0))}
	subject := fmt.Sprintf("%s in %s mode", *binary, *mode)
	if *addon {
		subject = addonName
	}
	fmt.Printf("Soaking %s for %s with seed %d\n", subject, *duration, *seed)
	err := s.run(context.Background(), *duration, cluster.KubeProxy{Binary: *binary, Mode: *mode, Args: append(strings.Fields(*args), "--profiling"), MaxFiles: maxFiles, PipeLog: true})
	if err != nil {
		if s.proxy != nil {
			lines := strings.Split(s.proxy.Log(), "\n")
			fmt.Printf("The end of the proxy's log:\n%s\n", strings.Join(lines[max(0, len(lines)-15):], "\n"))
		}
		fmt.Printf("FAIL\n%v\n", err)
		os.Exit(1)
	}
	fmt.Println("PASS")
}

func (s *soak) run(ctx context.Context, duration time.Duration, kubeProxy cluster.KubeProxy) error {
	if err := s.setUp(ctx, kubeProxy); err != nil {
		return err
	}
	before, err := s.baseline(ctx)
	if err != nil {
		return err
	}

	// Silent endpoints are probed for as long as they are listed, which would blur the two readings of usage.
	if err := s.writeFixedSlice(ctx, silent, silentAddresses()...); err != nil {
		return err
	}
	start := time.Now()
	traffic, stop := context.WithCancel(ctx)
	var clients sync.WaitGroup
	s.startClients(traffic, &clients)
	s.startNeighbours(traffic, &clients)
	var mortalErr error
	clients.Go(func() { mortalErr = s.dieAndReturn(traffic) })
	disrupted := s.disrupt(ctx, start.Add(duration))
	stop()
	clients.Wait()
	unlisted := s.writeFixedSlice(ctx, silent)
	fmt.Printf("Traffic ran for %s\n", time.Since(start).Round(time.Second))

	after, leaked := s.awaitRest(ctx, before)
	s.tally.print()
	printUsage(before, after)
	return errors.Join(disrupted, mortalErr, unlisted, s.tally.verdict(), leaked)
}

func (s *soak) setUp(ctx context.Context, kubeProxy cluster.KubeProxy) (err error) {
	if s.cluster, err = cluster.Start(ctx); err != nil {
		return err
	}
	if s.node, err = s.cluster.AddNode(ctx, cluster.NodeConfig{Name: "near"}); err != nil {
		return err
	}
	far, err := s.cluster.AddNode(ctx, cluster.NodeConfig{Name: "far"})
	if err != nil {
		return err
	}
	for i := range 2 * endpointCount {
		pod, err := []*cluster.Node{s.node, far}[i%2].AddPod(ctx, cluster.PodConfig{Name: fmt.Sprint("pod-", i)})
		if err != nil {
			return err
		}
		s.sparePods = append(s.sparePods, pod)
	}
	s.endpoints = make([]*endpoint, endpointCount)
	for i := range s.endpoints {
		if s.endpoints[i], err = s.startEndpoint(); err != nil {
			return err
		}
	}
	if err := errors.Join(s.createService(ctx, steady), s.createService(ctx, recreated), s.writeSlices(ctx, nil)); err != nil {
		return err
	}
	if err := errors.Join(s.setUpNeighbours(ctx, far), s.setUpMortal(ctx, far)); err != nil {
		return err
	}
	if s.addon {
		s.proxy, err = s.startAddon(ctx)
	} else {
		s.proxy, err = s.node.StartKubeProxy(ctx, kubeProxy)
	}
	if err != nil {
		return err
	}
	// The first sync opens both Services' ports.
	return s.awaitOutcome(ctx, completed)
}
