package cluster

import (
	"fmt"
	"os"
)

// Log is a program's output. A [Process] is one.
type Log interface {
	fmt.Stringer
	Log() string
}

type logFile struct{ name, path string }

// String names the program and its host.
func (l logFile) String() string { return l.name }

// Log returns what the program has written so far, to standard output and error.
func (l logFile) Log() string {
	log, err := os.ReadFile(l.path)
	if err != nil {
		return fmt.Sprintf("cannot read the log of %s: %v", l.name, err)
	}
	return string(log)
}

// LogFile returns the path of the file that Log reads.
func (l logFile) LogFile() string { return l.path }
