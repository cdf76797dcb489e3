package handover

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// wire carries whole messages.
type wire interface {
	send(message []byte, descriptors []int) error
	// receive fails if there are more bytes or descriptors. Those that it returns are the
	// caller's, even with an error.
	receive(maxBytes, maxDescriptors int) (message []byte, descriptors []int, err error)
	// deafen makes the other side's sends fail from now on. What it has sent can still be
	// received, whatever the deadline.
	deafen()
}

// socket is a wire of type SOCK_SEQPACKET.
type socket struct {
	*net.UnixConn
}

const network = "unixpacket"

func (s socket) send(message []byte, descriptors []int) error {
	var rights []byte
	if len(descriptors) > 0 {
		rights = unix.UnixRights(descriptors...)
	}
	_, _, err := s.WriteMsgUnix(message, rights, nil)
	return err
}

func (s socket) receive(maxBytes, maxDescriptors int) (message []byte, descriptors []int, err error) {
	// The kernel closes the descriptors for which there is no room.
	var rights []byte
	if maxDescriptors > 0 {
		rights = make([]byte, unix.CmsgLen(4*maxDescriptors))
	}
	message = make([]byte, maxBytes)
	n, rightsSize, flags, _, err := s.ReadMsgUnix(message, rights)
	if err != nil {
		return nil, nil, err
	}
	if rightsSize > 0 {
		// The kernel has made this message, and only one kind was asked for.
		header, data, _, _ := unix.ParseOneSocketControlMessage(rights[:rightsSize])
		descriptors, err = unix.ParseUnixRights(&unix.SocketControlMessage{Header: header, Data: data})
	}
	switch {
	case flags&unix.MSG_TRUNC != 0:
		err = fmt.Errorf("a message has more than %d bytes", maxBytes)
	case flags&unix.MSG_CTRUNC != 0:
		err = errors.New("a message has descriptors that were not expected, or that this process may not have")
	case n == 0:
		err = io.EOF
	}
	return message[:n], descriptors, err
}

func (s socket) deafen() {
	_, _ = s.CloseRead(), s.SetReadDeadline(time.Time{})
}

// paced is a socket that gives up when one message takes too long, however long all take together.
type paced struct {
	socket
	patience func() time.Duration
}

func (p paced) send(message []byte, descriptors []int) error {
	_ = p.SetWriteDeadline(time.Now().Add(p.patience()))
	return p.socket.send(message, descriptors)
}

func (p paced) receive(maxBytes, maxDescriptors int) ([]byte, []int, error) {
	_ = p.SetReadDeadline(time.Now().Add(p.patience()))
	return p.socket.receive(maxBytes, maxDescriptors)
}

func receiveExactly(w wire, size int) ([]byte, error) {
	message, _, err := w.receive(size, 0)
	if err == nil && len(message) != size {
		err = fmt.Errorf("a message has %d bytes, not %d", len(message), size)
	}
	return message, err
}

func sendData(w wire, data []byte) error {
	for chunk := range slices.Chunk(data, chunkSize) {
		if err := w.send(chunk, nil); err != nil {
			return err
		}
	}
	return nil
}

func receiveData(w wire, size int) (data []byte, err error) {
	for len(data) < size {
		chunk, err := receiveExactly(w, min(size-len(data), chunkSize))
		if err != nil {
			return nil, err
		}
		data = append(data, chunk...)
	}
	return data, nil
}

// maxJSON bounds an offer and an answer.
const maxJSON = 4096

func sendJSON[Message offer | answer](w wire, message Message) error {
	text, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return w.send(text, nil)
}

func receiveJSON[Message offer | answer](w wire) (message Message, err error) {
	text, _, err := w.receive(maxJSON, 0)
	if err == nil {
		err = json.Unmarshal(text, &message)
	}
	return message, err
}

func closeAll(descriptors []int) {
	for _, fd := range descriptors {
		_ = unix.Close(fd)
	}
}
