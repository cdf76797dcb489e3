package localhostproxy

import (
	"os"

	"golang.org/x/sys/unix"
)

const (
	// bulkSize is the batch from which splice is cheaper than copying.
	bulkSize = 16 << 10
	// pipeSize is the most that an unprivileged process may ask for by default.
	pipeSize = 1 << 20
)

// pipe is what splice moves bytes through. All of a worker's connections share
// one, and each leaves it empty, so a reader that stalls holds none.
type pipe struct {
	out, in int
}

func openPipe() (pipe, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return pipe{}, os.NewSyscallError("pipe2", err)
	}
	// A pipe that stays at its default size is only slower.
	_, _ = unix.FcntlInt(uintptr(fds[0]), unix.F_SETPIPE_SZ, pipeSize)
	return pipe{out: fds[0], in: fds[1]}, nil
}

func (p pipe) close() {
	closeFD(p.out)
	closeFD(p.in)
}

// splice moves one batch from s to its peer without copying it. It returns
// false to leave the event to read: splice stops at an urgent byte as it does
// at the end of the stream, so only read can tell what "nothing" means.
func (s *side) splice() bool {
	to, shared := s.peer, s.conn.worker.pipe
	room, err := sendRoom(to.fd)
	if err != nil {
		return false
	}
	if room == 0 {
		to.full = true
		return true
	}

	left, err := spliceFD(s.fd, shared.in, min(room, pipeSize))
	if left <= 0 {
		if err != nil && !wouldBlock(err) {
			s.die(err)
		}
		return false
	}
	s.bulk = left >= min(room, bulkSize)

	// A splice that fails halfway swallows the error, and returns a short count.
	// So go on until there is an answer, and do not take the EPIPE that then
	// follows for a sign of a FIN.
	for err == nil && left > 0 {
		var n int
		if n, err = spliceFD(shared.out, to.fd, left); err == nil {
			to.countSent(n)
			left -= n
		}
	}
	if left == 0 {
		return true
	}
	// Nothing but us reads the pipe, so this returns all that is in it.
	to.full, to.backlog = true, make([]byte, left)
	_, _ = unix.Read(shared.out, to.backlog)
	if !wouldBlock(err) {
		to.die(unix.ECONNRESET)
	}
	return true
}

func spliceFD(from, to, limit int) (int, error) {
	n, err := unix.Splice(from, nil, to, nil, limit, unix.SPLICE_F_NONBLOCK)
	return int(n), err
}

// sendRoom estimates how many bytes a socket will take now. It returns 0 only
// where epoll agrees that the socket is not writable.
func sendRoom(fd int) (int, error) {
	info, err := readMemoryInfo(fd)
	if err != nil {
		return 0, err
	}
	queued := int(info[unix.SK_MEMINFO_WMEM_QUEUED])
	free := int(info[unix.SK_MEMINFO_SNDBUF]) - queued
	if free < queued/2 {
		return 0, nil
	}
	// The kernel charges its own bookkeeping to the buffer too.
	return free - free/8, nil
}
