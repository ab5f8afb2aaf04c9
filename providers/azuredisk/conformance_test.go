package azuredisk_test

import (
	"strings"
	"testing"

	"github.com/attachkit/attachkit/internal/sim/azuresim"
	"github.com/attachkit/attachkit/providers/azuredisk"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/drivertest"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

var kinds = map[string]azuresim.Kind{
	"Uniform": azuresim.Uniform, "Flexible": azuresim.Flexible,
	"Standalone": azuresim.Standalone, "AvailabilitySet": azuresim.AvailabilitySet,
}

var writePaths = map[string]azuresim.ActionSupport{"Action": azuresim.ActionAllowed, "Update": azuresim.ActionUnsupported}

func TestConformance(t *testing.T) {
	clouds := map[string]azuresim.Options{
		"UniformByName":    {NodeNames: true},
		"FlexibleByName":   {NodeNames: true, Kind: azuresim.Flexible},
		"LocationReplies":  {LocationReplies: true},
		"OtherwiseGuessed": {Preempt: true, IgnoreRepeats: true, DetachFreesSlot: true, VagueErrors: true, EmptyPages: true, PageSize: 2},
	}
	for kindName, kind := range kinds {
		for pathName, action := range writePaths {
			clouds[kindName+pathName] = azuresim.Options{Kind: kind, Action: action}
		}
	}
	for name, opts := range clouds {
		t.Run(name, func(t *testing.T) { drivertest.Run(t, harness(opts)) })
	}
}

func harness(opts azuresim.Options) drivertest.Harness {
	var sim *azuresim.Sim
	return drivertest.Harness{
		New: func(_ *testing.T, timing drivertest.Timing) volumestest.Simulator {
			opts.RoundTrip, opts.OperationTime = timing.RoundTrip, timing.OperationTime
			sim = azuresim.New(opts)
			if opts.Action != azuresim.ActionAllowed {
				return updateOnly{sim}
			}
			return sim
		},
		NodeSpellings: func(node volumes.NodeID) []volumes.NodeID {
			names := sim.Identity(node)
			return []volumes.NodeID{"azure://" + names.ID, names.ManagedBy, volumes.NodeID(strings.ToUpper(string(node)))}
		},
		VolumeSpellings: func(volume volumes.VolumeID) []volumes.VolumeID {
			return []volumes.VolumeID{volumes.VolumeID(strings.ToUpper(string(volume))), volume[1:] + "/"}
		},
		BootVolume: func(_ volumestest.Simulator, node volumes.NodeID) volumes.VolumeID {
			return sim.Identity(node).BootDisk
		},
	}
}

// updateOnly spares the suite, which counts writes, the refusal that leads to the
// fallback.
type updateOnly struct{ *azuresim.Sim }

func (u updateOnly) NewDriver() (volumes.Driver, error) {
	return u.Driver(&azuredisk.Options{DisableAction: true})
}
