package redirect

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

// These are offsets in the kernel's struct bpf_sock_addr, and then in its struct bpf_sock.
const (
	userIP4, userIP6, userPort, protocolField, socketField = 4, 8, 24, 36, 64
	boundDevice, boundIP4                                  = 0, 24
)

const (
	// These registers outlast a call.
	request, socket, found, freePorts = asm.R6, asm.R7, asm.R8, asm.R9
	// The stack has the address that was asked for, the socket's cookie, and a routeValue's Tuple.
	keyAt, cookieAt, tupleAt = -24, -32, -32 - tupleRoom
	tupleEnd                 = tupleAt + tupleRoom

	// A client is redirected if enoughFree of so many random source ports are free. That relays
	// one in 2 million while a tenth are taken, and all but one in 2,000 once nine tenths are.
	sampledPorts, enoughFree = 16, 7
)

// field is a word of the request, and its place in an address.
type field struct {
	inRequest, inAddress int16
}

var (
	ipv4Fields = []field{{userIP4, 12}, {userPort, 16}}
	ipv6Fields = []field{{userIP6, 0}, {userIP6 + 4, 4}, {userIP6 + 8, 8}, {userIP6 + 12, 12}, {userPort, 16}}
)

// connectProgram sends a TCP client of an address in routes to the address that it maps
// to, and notes in origins what the client asked for. Each part runs into the next, or jumps.
func (h *hook) connectProgram(fields []field, netns uint64) asm.Instructions {
	return slices.Concat(
		h.passOverOthers(netns),
		storeKey(fields),
		h.followTrial(),
		labelled("route", h.findRoute()),
		giveWayIfCrowded(),
		labelled("redirect", h.noteOrigin()),
		labelled("rewrite", rewriteAndAllow(fields)),
	)
}

func labelled(label string, part asm.Instructions) asm.Instructions {
	part[0] = part[0].WithSymbol(label)
	return part
}

// stackPointer points a register at a place on the stack.
func stackPointer(to asm.Register, at int32) asm.Instructions {
	return asm.Instructions{asm.Mov.Reg(to, asm.RFP), asm.Add.Imm(to, at)}
}

// passOverOthers allows the connections that are none of ours.
func (h *hook) passOverOthers(netns uint64) asm.Instructions {
	return asm.Instructions{
		asm.Mov.Reg(request, asm.R1),
		asm.LoadMem(asm.R0, request, protocolField, asm.Word),
		asm.JNE.Imm(asm.R0, unix.IPPROTO_TCP, "allow"),
		// A pod's 127.0.0.1 is its own.
		asm.FnGetNetnsCookie.Call(),
		asm.LoadImm(asm.R1, int64(netns), asm.DWord),
		asm.JNE.Reg(asm.R0, asm.R1, "allow"),

		// The socket may have been redirected before, and have failed to connect.
		asm.LoadMem(socket, request, socketField, asm.DWord),
		asm.LoadMapPtr(asm.R1, h.origins.FD()),
		asm.Mov.Reg(asm.R2, socket),
		asm.FnSkStorageDelete.Call(),

		// One that is bound to loopback could not reach a pod. An IPv6 socket
		// that is bound to any one address has this field set too.
		asm.LoadMem(asm.R0, socket, boundIP4, asm.Word),
		asm.JNE.Imm(asm.R0, 0, "allow"),
		asm.LoadMem(asm.R0, socket, boundDevice, asm.Word),
		asm.JNE.Imm(asm.R0, 0, "allow"),
	}
}

// storeKey writes each word once, and the last first. Without CAP_PERFMON, Linux 6.1 takes the
// lower half of 8 bytes of stack for a spilled pointer, and forbids writing the other half after it.
func storeKey(fields []field) (part asm.Instructions) {
	mapped := addressOf(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)).IP
	for at := int16(addressSize - 4); at >= 0; at -= 4 {
		if i := slices.IndexFunc(fields, func(f field) bool { return f.inAddress == at }); i >= 0 {
			part = append(part, asm.LoadMem(asm.R0, request, fields[i].inRequest, asm.Word))
		} else {
			part = append(part, asm.Mov.Imm32(asm.R0, int32(binary.NativeEndian.Uint32(mapped[at:]))))
		}
		part = append(part, asm.StoreMem(asm.RFP, keyAt+at, asm.R0, asm.Word))
	}
	return part
}

// lookUp sets found to a map's value for a key on the stack, or jumps.
func lookUp(mapFD int, at int32, otherwise string) asm.Instructions {
	return append(stackPointer(asm.R2, at),
		asm.LoadMapPtr(asm.R1, mapFD),
		asm.FnMapLookupElem.Call(),
		asm.JEq.Imm(asm.R0, 0, otherwise),
		asm.Mov.Reg(found, asm.R0),
	)
}

// followTrial redirects a probe whatever it asks for, because a predecessor's hook may have changed that.
func (h *hook) followTrial() asm.Instructions {
	part := asm.Instructions{
		asm.Mov.Reg(asm.R1, request),
		asm.FnGetSocketCookie.Call(),
		asm.StoreMem(asm.RFP, cookieAt, asm.R0, asm.DWord),
	}
	part = append(part, lookUp(h.trials.FD(), cookieAt, "route")...)
	for at := int16(0); at < addressSize; at += 4 {
		part = append(part, asm.LoadMem(asm.R0, asm.RFP, keyAt+at, asm.Word), asm.StoreMem(found, seenField+at, asm.R0, asm.Word))
	}
	return append(part, asm.Ja.Label("rewrite"))
}

func (h *hook) findRoute() asm.Instructions {
	return lookUp(h.routes.FD(), keyAt, "allow")
}

// giveWayIfCrowded leaves a client to the relay if its cluster IP is running out of source ports.
// Looking at the kernel's own sockets needs no count of ours, and sees everyone's connections.
func giveWayIfCrowded() asm.Instructions {
	part := asm.Instructions{
		asm.LoadMem(asm.R0, found, portsField, asm.Word),
		asm.JEq.Imm(asm.R0, 0, "redirect"),
	}
	for at := int16(0); at < tupleRoom; at += 8 {
		part = append(part, asm.LoadMem(asm.R0, found, tupleField+at, asm.DWord), asm.StoreMem(asm.RFP, tupleAt+at, asm.R0, asm.DWord))
	}
	part = append(part,
		asm.Mov.Imm(freePorts, 0),
		asm.LoadMem(asm.R0, found, tupleSizeField, asm.Word),
		asm.JEq.Imm(asm.R0, ipv6TupleSize, "ipv6"),
	)
	return slices.Concat(part, samplePorts(ipv4TupleSize), labelled("ipv6", samplePorts(ipv6TupleSize)))
}

// samplePorts ends in a jump either way. The verifier wants the size to be a constant.
func samplePorts(tupleSize int32) (part asm.Instructions) {
	const currentNetns = -1
	for i := range sampledPorts {
		isFree, next := fmt.Sprint("free ", tupleSize, i), fmt.Sprint("next ", tupleSize, i)
		part = append(part,
			asm.FnGetPrandomU32.Call(),
			asm.LoadMem(asm.R1, found, portsField, asm.Word),
			asm.Mod.Reg32(asm.R0, asm.R1),
			asm.LSh.Imm32(asm.R0, 1),
			asm.LoadMem(asm.R1, found, firstPortField, asm.Word),
			asm.Add.Reg32(asm.R0, asm.R1),
			asm.HostTo(asm.BE, asm.R0, asm.Half),
			asm.StoreMem(asm.RFP, tupleEnd-2, asm.R0, asm.Half),
		)
		part = append(part, stackPointer(asm.R2, tupleEnd-tupleSize)...)
		part = append(part,
			asm.Mov.Reg(asm.R1, request),
			asm.Mov.Imm(asm.R3, tupleSize),
			asm.Mov.Imm(asm.R4, currentNetns),
			asm.Mov.Imm(asm.R5, 0),
			// This kind of lookup finds sockets in TIME_WAIT too.
			asm.FnSkcLookupTcp.Call(),
			asm.JEq.Imm(asm.R0, 0, isFree),
			asm.Mov.Reg(asm.R1, asm.R0),
			asm.FnSkRelease.Call(),
			asm.Ja.Label(next),
			asm.Add.Imm(freePorts, 1).WithSymbol(isFree),
			asm.JGE.Imm(freePorts, enoughFree, "redirect").WithSymbol(next),
		)
	}
	return append(part, asm.Ja.Label("allow"))
}

func (h *hook) noteOrigin() asm.Instructions {
	return append(stackPointer(asm.R3, keyAt),
		asm.LoadMapPtr(asm.R1, h.origins.FD()),
		asm.Mov.Reg(asm.R2, socket),
		asm.Mov.Imm(asm.R4, unix.BPF_LOCAL_STORAGE_GET_F_CREATE),
		asm.FnSkStorageGet.Call(),
		asm.JEq.Imm(asm.R0, 0, "allow"),
	)
}

// peerProgram has getpeername give a redirected client the address that it asked for.
func (h *hook) peerProgram(fields []field) asm.Instructions {
	return append(asm.Instructions{
		asm.Mov.Reg(request, asm.R1),
		asm.LoadMapPtr(asm.R1, h.origins.FD()),
		asm.LoadMem(asm.R2, request, socketField, asm.DWord),
		asm.Mov.Imm(asm.R3, 0),
		asm.Mov.Imm(asm.R4, 0),
		asm.FnSkStorageGet.Call(),
		asm.JEq.Imm(asm.R0, 0, "allow"),
		asm.Mov.Reg(found, asm.R0),
	}, rewriteAndAllow(fields)...)
}

// rewriteAndAllow puts the address that was found into the request.
func rewriteAndAllow(fields []field) (part asm.Instructions) {
	for _, f := range fields {
		part = append(part, asm.LoadMem(asm.R0, found, f.inAddress, asm.Word), asm.StoreMem(request, f.inRequest, asm.R0, asm.Word))
	}
	return append(part, asm.Mov.Imm(asm.R0, 1).WithSymbol("allow"), asm.Return())
}
