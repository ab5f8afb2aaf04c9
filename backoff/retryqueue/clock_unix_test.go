//go:build unix

package retryqueue_test

import (
	"syscall"
	"time"
)

// timeUsed is the process's CPU time, which other load disturbs little.
func timeUsed() time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		panic(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
