package volumestest_test

import (
	"strings"
	"testing"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/drivertest"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func harness() drivertest.Harness {
	return drivertest.Harness{
		New: func(_ *testing.T, timing drivertest.Timing) volumestest.Simulator {
			return volumestest.New(&volumestest.Options{RoundTrip: timing.RoundTrip, OperationTime: timing.OperationTime})
		},
		NodeSpellings: func(id volumes.NodeID) []volumes.NodeID {
			return []volumes.NodeID{volumes.NodeID(strings.ToUpper(string(id)))}
		},
		VolumeSpellings: func(id volumes.VolumeID) []volumes.VolumeID {
			return []volumes.VolumeID{volumes.VolumeID(strings.ToUpper(string(id)))}
		},
		BootVolume: func(_ volumestest.Simulator, node volumes.NodeID) volumes.VolumeID {
			return "boot-" + volumes.VolumeID(node)
		},
	}
}

func TestConformance(t *testing.T) { drivertest.Run(t, harness()) }

func TestConformanceInRealTime(t *testing.T) {
	h := harness()
	h.RealTime = true
	drivertest.Run(t, h)
}
