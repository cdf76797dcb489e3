//go:build linux

package addon

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

func serviceList(count int) *v1.ServiceList {
	list := &v1.ServiceList{ListMeta: metav1.ListMeta{ResourceVersion: "7"}}
	for i := range count {
		list.Items = append(list.Items, v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: fmt.Sprint("service-", i)}})
	}
	return list
}

// onTheWire uses the API server's own encoder.
func onTheWire(t *testing.T, object runtime.Object) []byte {
	t.Helper()
	encoder := scheme.Codecs.EncoderForVersion(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), v1.SchemeGroupVersion)
	data, err := runtime.Encode(encoder, object)
	require.NoError(t, err)
	return data
}

// servicesFrom starts an API server that does not stream lists, and answers plain ones with list.
func servicesFrom(t *testing.T, list http.HandlerFunc) (*api, source) {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		query := request.URL.Query()
		switch {
		case query.Has("sendInitialEvents"):
			w.WriteHeader(http.StatusUnprocessableEntity)
		case query.Has("watch"):
			<-request.Context().Done()
		default:
			w.Header().Set("Content-Type", runtime.ContentTypeProtobuf)
			list(w, request)
		}
	}))
	t.Cleanup(server.Close)
	client, err := kubernetes.NewForConfig(&rest.Config{Host: server.URL})
	require.NoError(t, err)
	services := source{client: client.CoreV1().RESTClient(), resource: "services", empty: &v1.Service{}, labelSelector: "!skip"}
	return &api{client: client}, services
}

func keepWhole(object any) (any, error) { return object, nil }

func TestInformerTrimsBeforeTheWholeListHasArrived(t *testing.T) {
	const count = 100
	data := onTheWire(t, serviceList(count))
	trimming := make(chan struct{})
	a, from := servicesFrom(t, func(w http.ResponseWriter, request *http.Request) {
		assert.Equal(t, "!skip", request.URL.Query().Get("labelSelector"))
		assert.Equal(t, "0", request.URL.Query().Get("resourceVersion"), "only this version is sure to spare etcd")
		_, _ = w.Write(data[:len(data)/10])
		w.(http.Flusher).Flush()
		select {
		case <-trimming:
		case <-time.After(patience):
			t.Error("no item is trimmed while the rest of the list is held back")
		}
		_, _ = w.Write(data[len(data)/10:])
	})
	beginTrimming := sync.OnceFunc(func() { close(trimming) })
	factory := a.informers(func(object any) (any, error) {
		beginTrimming()
		return object, nil
	}, from)
	informer := factory.Core().V1().Services().Informer()
	factory.Start(t.Context().Done())
	require.Eventually(t, informer.HasSynced, 2*patience, time.Millisecond)
	require.Len(t, informer.GetStore().List(), count)
}

func TestListHoldsTheTrimmedItemsAndTheWayToTheNextPage(t *testing.T) {
	for _, count := range []int{0, 3} {
		sent := serviceList(count)
		sent.Continue = "next page"
		var want []runtime.Object
		for i := range sent.Items {
			want = append(want, sent.Items[i].DeepCopy())
			sent.Items[i].Annotations = map[string]string{"bulk": strings.Repeat("x", 10000)}
		}
		got, err := source{empty: &v1.Service{}}.readList(bytes.NewReader(onTheWire(t, sent)), newSieve(nil, nil).trim)
		require.NoError(t, err)
		require.Equal(t, sent.ListMeta, got.ListMeta)
		require.Equal(t, want, got.Items)
	}
}

func TestListThatIsCutShortIsNeverTakenForASmallerOne(t *testing.T) {
	const count = 3
	data := onTheWire(t, serviceList(count))
	for length := range data {
		list, err := source{empty: &v1.Service{}}.readList(bytes.NewReader(data[:length]), keepWhole)
		// Empty fields follow the list, and a cut between those loses nothing.
		if err == nil {
			require.NotNil(t, list, "cut at byte %d", length)
			require.Len(t, list.Items, count, "cut at byte %d", length)
		}
	}
}

func TestListInAnotherFormatIsAnError(t *testing.T) {
	_, err := source{empty: &v1.Service{}}.readList(strings.NewReader(`{"items":[]}`), keepWhole)
	require.ErrorContains(t, err, "not in protobuf")
}

// An informer lists from the newest version only if it recognises this error.
func TestListKeepsTheServersReasonForAFailure(t *testing.T) {
	expired := onTheWire(t, &apierrors.NewResourceExpired("too old").ErrStatus)
	_, from := servicesFrom(t, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusGone)
		_, _ = w.Write(expired)
	})
	_, err := from.listWatch(keepWhole).ListWithContext(t.Context(), metav1.ListOptions{ResourceVersion: "1"})
	require.True(t, apierrors.IsResourceExpired(err), "the error is %v", err)
}
