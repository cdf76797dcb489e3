//go:build linux

package addon

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

// A list in the API's protobuf format is a prefix and an envelope, one of whose fields is the list itself.
const (
	protobufPrefix = "k8s\x00"

	envelopeContentField = 2
	listMetadataField    = 1
	listItemField        = 2

	// A field's tag ends in its wire type. Every field of an envelope or a list has the type that a length follows.
	wireTypeBits    = 3
	lengthDelimited = 2
)

// apiObject is an object of a built-in kind.
type apiObject interface {
	runtime.Object
	Unmarshal([]byte) error
}

// source is the objects of one kind that an informer follows.
type source struct {
	client   rest.Interface
	resource string
	// empty is an object of the kind with nothing set.
	empty apiObject

	labelSelector, fieldSelector string
}

// listWatch trims each item of a list as it arrives. If the API server does not stream lists, client-go
// decodes every item before it trims the first. Asking for pages would not do: such a server ignores the
// limit when it lists from its cache, and otherwise every node's list would be read from etcd.
func (s source) listWatch(trim cache.TransformFunc) *cache.ListWatch {
	selectObjects := func(options *metav1.ListOptions) {
		options.LabelSelector = s.labelSelector
		options.FieldSelector = s.fieldSelector
	}
	listWatch := cache.NewFilteredListWatchFromClient(s.client, s.resource, metav1.NamespaceAll, selectObjects)
	listWatch.ListWithContextFunc = func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		selectObjects(&options)
		request := s.client.Get().Resource(s.resource).VersionedParams(&options, metav1.ParameterCodec)
		body, err := request.SetHeader("Accept", runtime.ContentTypeProtobuf).Stream(ctx)
		if err != nil {
			return nil, err
		}
		defer func() { _ = body.Close() }()
		return s.readList(body, trim)
	}
	return listWatch
}

// readList holds one untrimmed item at a time.
func (s source) readList(body io.Reader, trim cache.TransformFunc) (*internalversion.List, error) {
	prefix := make([]byte, len(protobufPrefix))
	_, err := io.ReadFull(body, prefix)
	if err != nil {
		return nil, err
	}
	if string(prefix) != protobufPrefix {
		return nil, fmt.Errorf("the list is not in protobuf; it begins with %q", prefix)
	}

	var list *internalversion.List
	err = eachField(body, func(number uint64, value io.Reader) (err error) {
		if number == envelopeContentField {
			list, err = s.readContent(value, trim)
		}
		return err
	})
	if err == nil && list == nil {
		// An empty list in its place would close every port.
		return nil, io.ErrUnexpectedEOF
	}
	return list, err
}

func (s source) readContent(content io.Reader, trim cache.TransformFunc) (*internalversion.List, error) {
	list := &internalversion.List{}
	// Unmarshal copies what it keeps, so one buffer serves all fields.
	var buffer bytes.Buffer
	err := eachField(content, func(number uint64, value io.Reader) error {
		buffer.Reset()
		_, err := buffer.ReadFrom(value)
		if err != nil {
			return err
		}
		switch number {
		case listMetadataField:
			return list.ListMeta.Unmarshal(buffer.Bytes())
		case listItemField:
			item, err := s.decodeItem(buffer.Bytes(), trim)
			list.Items = append(list.Items, item)
			return err
		}
		return nil
	})
	return list, err
}

func (s source) decodeItem(data []byte, trim cache.TransformFunc) (runtime.Object, error) {
	item := s.empty.DeepCopyObject().(apiObject)
	err := item.Unmarshal(data)
	if err != nil {
		return nil, err
	}
	trimmed, err := trim(item)
	if err != nil {
		return nil, err
	}
	return trimmed.(runtime.Object), nil
}

// eachField visits the fields of a protobuf message in order, and skips what visit leaves unread.
// The protobuf libraries want a whole message in memory.
func eachField(message io.Reader, visit func(number uint64, value io.Reader) error) error {
	reader := bufio.NewReader(message)
	for {
		tag, err := binary.ReadUvarint(reader)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		number, wireType := tag>>wireTypeBits, tag%(1<<wireTypeBits)
		if wireType != lengthDelimited {
			return fmt.Errorf("field %d has the unexpected protobuf wire type %d", number, wireType)
		}
		length, err := binary.ReadUvarint(reader)
		if err != nil {
			return err
		}
		value := &io.LimitedReader{R: reader, N: int64(length)}
		err = visit(number, value)
		if err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, value)
		if err != nil {
			return err
		}
		if value.N != 0 {
			return io.ErrUnexpectedEOF
		}
	}
}
