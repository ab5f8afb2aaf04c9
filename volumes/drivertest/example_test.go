package drivertest_test

import (
	"testing"

	"github.com/attachkit/attachkit/volumes/drivertest"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// The suite needs a *testing.T, so this is a test function to copy. Put a
// simulator of your own cloud in the place of the in-memory one.
func ExampleRun() {
	testConformance := func(t *testing.T) {
		drivertest.Run(t, drivertest.Harness{
			New: func(_ *testing.T, timing drivertest.Timing) volumestest.Simulator {
				return volumestest.New(&volumestest.Options{RoundTrip: timing.RoundTrip, OperationTime: timing.OperationTime})
			},
		})
	}
	_ = testConformance
}
