//go:build !unix

package retryqueue_test

import "time"

var processStart = time.Now()

// timeUsed is wall time, where there is no getrusage.
func timeUsed() time.Duration { return time.Since(processStart) }
