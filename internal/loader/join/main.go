//go:build linux && (amd64 || arm64)

// Command join writes its parts to a file, and runs that with the arguments from "--" on.
//
//	join OUTPUT PART... -- ARGUMENT...
//
// If a system call fails, it exits with the error's number.
//
// It must be linked with "-s -w -E main.start". Go's runtime then never starts, and the
// linker drops enough of it for the program to fit a ConfigMap.
package main

// start is the entry point, in assembly. It expects the stack as the kernel leaves it.
func start()

func main() { start() }
