#include "textflag.h"
#include "start.h"

#define SYS_openat	56
#define SYS_close	57
#define SYS_write	64
#define SYS_sendfile	71
#define SYS_exit	93
#define SYS_execve	221

// CHECKED makes a system call, and leaves its result in R0.
#define CHECKED(number) MOVD $number, R8; SVC; TBNZ $63, R0, failed

// R19 is the stack: argc, argv, 0, envp. R20 walks argv. R21 is the output, and R22 a part.
TEXT ·start(SB), NOSPLIT|NOFRAME, $0-0
	MOVD	RSP, R19
	ADD	$16, R19, R20

	MOVD	$AT_FDCWD, R0
	MOVD	(R20), R1
	MOVD	$OUTPUT_FLAGS, R2
	MOVD	$OUTPUT_MODE, R3
	CHECKED(SYS_openat)
	MOVD	R0, R21

next:
	ADD	$8, R20
	MOVD	(R20), R1
	MOVBU	(R1), R0
	CMP	$DASH, R0
	BEQ	run

	MOVD	$AT_FDCWD, R0
	MOVD	$PART_FLAGS, R2
	CHECKED(SYS_openat)
	MOVD	R0, R22

copy:
	MOVD	R21, R0
	MOVD	R22, R1
	MOVD	$0, R2
	MOVD	$COPY_SIZE, R3
	CHECKED(SYS_sendfile)
	CBNZ	R0, copy
	B	next

run:
	// A file that is open for writing cannot be run.
	MOVD	R21, R0
	CHECKED(SYS_close)

	MOVD	16(R19), R0
	MOVD	R20, R1
	MOVD	(R19), R2
	ADD	R2<<3, R19, R2
	ADD	$16, R2
	CHECKED(SYS_execve)

failed:
	NEG	R0, R23
	MOVD	$2, R0
	MOVD	$message<>(SB), R1
	MOVD	$MESSAGE_SIZE, R2
	MOVD	$SYS_write, R8
	SVC

	MOVD	R23, R0
	MOVD	$SYS_exit, R8
	SVC
	RET
