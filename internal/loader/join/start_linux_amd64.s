#include "textflag.h"
#include "start.h"

#define SYS_write	1
#define SYS_close	3
#define SYS_sendfile	40
#define SYS_execve	59
#define SYS_exit	60
#define SYS_openat	257

// CHECKED makes a system call, and leaves its result in AX.
#define CHECKED(number) MOVQ $number, AX; SYSCALL; TESTQ AX, AX; JMI failed

// R12 is the stack: argc, argv, 0, envp. R13 walks argv. R14 is the output, and R15 a part.
TEXT ·start(SB), NOSPLIT|NOFRAME, $0-0
	MOVQ	SP, R12
	LEAQ	16(R12), R13

	MOVQ	$AT_FDCWD, DI
	MOVQ	(R13), SI
	MOVQ	$OUTPUT_FLAGS, DX
	MOVQ	$OUTPUT_MODE, R10
	CHECKED(SYS_openat)
	MOVQ	AX, R14

next:
	ADDQ	$8, R13
	MOVQ	(R13), SI
	CMPB	(SI), $DASH
	JEQ	run

	MOVQ	$AT_FDCWD, DI
	MOVQ	$PART_FLAGS, DX
	CHECKED(SYS_openat)
	MOVQ	AX, R15

copy:
	MOVQ	R14, DI
	MOVQ	R15, SI
	MOVQ	$0, DX
	MOVQ	$COPY_SIZE, R10
	CHECKED(SYS_sendfile)
	JNE	copy
	JMP	next

run:
	// A file that is open for writing cannot be run.
	MOVQ	R14, DI
	CHECKED(SYS_close)

	MOVQ	16(R12), DI
	MOVQ	R13, SI
	MOVQ	(R12), AX
	LEAQ	16(R12)(AX*8), DX
	CHECKED(SYS_execve)

failed:
	MOVQ	AX, BX
	MOVQ	$2, DI
	LEAQ	message<>(SB), SI
	MOVQ	$MESSAGE_SIZE, DX
	MOVQ	$SYS_write, AX
	SYSCALL

	MOVQ	BX, DI
	NEGQ	DI
	MOVQ	$SYS_exit, AX
	SYSCALL
	RET
