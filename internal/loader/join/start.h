// What is the same on each architecture.

#define AT_FDCWD	-100
// O_WRONLY | O_CREAT | O_TRUNC
#define OUTPUT_FLAGS	0x241
#define OUTPUT_MODE	0755
// O_RDONLY | O_CLOEXEC
#define PART_FLAGS	0x80000
#define COPY_SIZE	0x100000
#define DASH	0x2d

#define MESSAGE_SIZE	128
DATA message<>+0(SB)/64, $"Cannot write or run the loader; the exit code is the errno. The "
DATA message<>+64(SB)/64, $"disk may be full or mounted noexec, or a ConfigMap was damaged.\n"
GLOBL message<>(SB), RODATA|NOPTR, $MESSAGE_SIZE
