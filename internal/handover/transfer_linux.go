package handover

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const (
	// version is that of the messages after the handshake. Each release must take the
	// version that the one before it offers.
	version = 1

	chunkSize = 64 << 10
	// batchSize is the most descriptors that the kernel puts in one message.
	batchSize = 253
	// maxBytes bounds one family's data, and the routes.
	maxBytes = 64 << 20
)

// Proxy is one IP family's *localhostproxy.Addon.
type Proxy interface {
	Pause() localhostproxy.Snapshot
	StopRefusing()
	Resume()
	Relinquish()
	Prepare(localhostproxy.Snapshot) (takeOver func(current bool), err error)
	Settle(current bool) (left int)
}

// offer has a part for each Proxy. In every version it is JSON with that field.
type offer struct {
	Version int    `json:"version"`
	Parts   []part `json:"parts"`
	// Routes is the size of the kernel redirect's, which follow only if the answer asks for them.
	Routes int `json:"routes,omitempty"`
	// Refusing is set if a TCP port refuses. Unless the answer has TakesRefusing, such ports are made to listen first.
	Refusing bool `json:"refusing,omitempty"`
}

type part struct {
	Bytes       int `json:"bytes"`
	Descriptors int `json:"descriptors"`
}

// answer follows the offer, the routes if they are sent, and the last part.
type answer struct {
	Refusal       string `json:"refusal,omitempty"`
	SendRoutes    bool   `json:"sendRoutes,omitempty"`
	TakesRefusing bool   `json:"takesRefusing,omitempty"`
}

// refusal is why a successor will not take over.
type refusal string

func (r refusal) Error() string { return "the successor refuses: " + string(r) }

// give returns how many sockets the successor has taken. With an error, the proxies
// have them all still.
func give(w wire, proxies []Proxy, b bequest) (sockets int, err error) {
	var snapshots []localhostproxy.Snapshot
	for _, proxy := range proxies {
		s := proxy.Pause()
		snapshots = append(snapshots, s)
		sockets += len(s.Descriptors)
	}
	err = sendSnapshots(w, proxies, snapshots, b)
	for _, proxy := range proxies {
		if err == nil {
			proxy.Relinquish()
		} else {
			proxy.Resume()
		}
	}
	return sockets, err
}

func sendSnapshots(w wire, proxies []Proxy, snapshots []localhostproxy.Snapshot, b bequest) error {
	o := offer{Version: version, Routes: len(b.routes)}
	for _, s := range snapshots {
		o.Parts = append(o.Parts, part{len(s.Data), len(s.Descriptors)})
		o.Refusing = o.Refusing || s.Refusing
	}
	if err := sendJSON(w, o); err != nil {
		return err
	}
	accepted, err := receiveJSON[answer](w)
	if err := cmp.Or(err, accepted.err()); err != nil {
		return err
	}
	if accepted.SendRoutes {
		if err := b.send(w); err != nil {
			return err
		}
	}
	if o.Refusing && !accepted.TakesRefusing {
		for _, proxy := range proxies {
			proxy.StopRefusing()
		}
	}
	for _, s := range snapshots {
		if err := sendData(w, s.Data); err != nil {
			return err
		}
		for batch := range slices.Chunk(s.Descriptors, batchSize) {
			if err := w.send([]byte{0}, batch); err != nil {
				return err
			}
		}
	}
	err = receiveAnswer(w)
	if err != nil && !errors.As(err, new(refusal)) {
		// The answer may be on its way even now. After this it has come, or never will.
		if w.deafen(); receiveAnswer(w) == nil {
			return nil
		}
	}
	return err
}

func receiveAnswer(w wire) error {
	a, err := receiveJSON[answer](w)
	return cmp.Or(err, a.err())
}

func (a answer) err() error {
	if a.Refusal != "" {
		return refusal(a.Refusal)
	}
	return nil
}

// take returns how many sockets the proxies have taken. With an error, they have none.
func take(w wire, proxies []Proxy, current func() bool, redirect Redirect) (sockets int, err error) {
	o, err := receiveJSON[offer](w)
	if err != nil && o.Version == 0 {
		return 0, err
	}
	if fault := errors.Join(o.check(len(proxies)), err); fault != nil {
		return 0, respond(w, fault)
	}
	if err := sendJSON(w, answer{SendRoutes: o.Routes > 0, TakesRefusing: o.Refusing}); err != nil {
		return 0, err
	}
	if o.Routes > 0 {
		settle, err := inheritRoutes(w, o.Routes, redirect)
		defer settle()
		if err != nil {
			return 0, err
		}
	}

	var received []int
	defer func() {
		if err != nil {
			closeAll(received)
		}
	}()
	var takeOvers []func(bool)
	var faults []error
	for i, p := range o.Parts {
		s, err := receiveSnapshot(w, p)
		if received = append(received, s.Descriptors...); err != nil {
			return 0, err
		}
		takeOver, fault := proxies[i].Prepare(s)
		takeOvers, faults = append(takeOvers, takeOver), append(faults, fault)
	}
	if err := respond(w, errors.Join(faults...)); err != nil {
		return 0, err
	}
	for _, takeOver := range takeOvers {
		takeOver(current())
	}
	return len(received), nil
}

// respond returns nil if it has said yes, and that was delivered.
func respond(w wire, fault error) error {
	if fault == nil {
		return sendJSON(w, answer{})
	}
	why := fmt.Sprintf("%.500s", fault)
	return errors.Join(refusal(why), sendJSON(w, answer{Refusal: why}))
}

func (o offer) check(proxies int) error {
	if o.Version != version {
		return fmt.Errorf("the offer has format version %d, and it knows only %d", o.Version, version)
	}
	if len(o.Parts) != proxies {
		return fmt.Errorf("the offer has %d parts, not %d", len(o.Parts), proxies)
	}
	if o.Routes > maxBytes {
		return fmt.Errorf("the routes have %d bytes, and the limit is %d", o.Routes, maxBytes)
	}
	free, err := freeDescriptors()
	for _, p := range o.Parts {
		if p.Bytes < 0 || p.Bytes > maxBytes {
			return fmt.Errorf("a part has %d bytes, and the limit is %d", p.Bytes, maxBytes)
		}
		if p.Descriptors < 0 || p.Descriptors > free {
			tooFew := fmt.Errorf("it has room for %d more descriptors, not %d; raise its RLIMIT_NOFILE", max(free, 0), p.Descriptors)
			return errors.Join(tooFew, err)
		}
		free -= p.Descriptors
	}
	return nil
}

// freeDescriptors counts those that the process can take and still serve new clients.
func freeDescriptors() (int, error) {
	open, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return 0, err
	}
	return localhostproxy.MaxDescriptors() - len(open), nil
}

// receiveSnapshot returns the descriptors that have come, even with an error.
func receiveSnapshot(w wire, p part) (s localhostproxy.Snapshot, err error) {
	if s.Data, err = receiveData(w, p.Bytes); err != nil {
		return s, err
	}
	for len(s.Descriptors) < p.Descriptors {
		_, batch, err := w.receive(1, min(p.Descriptors-len(s.Descriptors), batchSize))
		if s.Descriptors = append(s.Descriptors, batch...); err != nil {
			return s, err
		}
	}
	return s, nil
}
