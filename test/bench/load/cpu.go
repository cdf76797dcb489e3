package load

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// cpuTime adds up the scheduler's own count, in nanoseconds, for all threads of
// the processes. The times in /proc/PID/stat move in whole ticks.
func cpuTime(pids []int) (time.Duration, error) {
	var total time.Duration
	for _, pid := range pids {
		// The clock that clock_getcpuclockid(3) returns.
		clock := int32(^pid<<3 | 2)
		var spent unix.Timespec
		if err := unix.ClockGettime(clock, &spent); err != nil {
			return 0, fmt.Errorf("reading the CPU time of process %d: %w", pid, err)
		}
		total += time.Duration(spent.Nano())
	}
	return total, nil
}
