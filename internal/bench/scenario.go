package main

import (
	"context"
	"time"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

type verb int

const (
	verify verb = iota
	attach
	detach
)

// scenario is one piece of work, the same on every cloud.
type scenario struct {
	name           string
	verb           verb
	nodes, perNode int
	// storm gives each volume a caller of its own, and adds a neighbour who takes
	// half of each rate quota's refill.
	storm bool
	// timed holds the client to within allowedLag of the floor's time.
	timed bool
}

var scenarios = []scenario{
	{name: "Steady verify", verb: verify, nodes: 200, perNode: 5},
	{name: "Lone attach", verb: attach, nodes: 1, perNode: 1},
	{name: "Node drain", verb: detach, nodes: 1, perNode: 25, timed: true},
	{name: "Scale-down", verb: detach, nodes: 20, perNode: 25, timed: true},
	{name: "Storm", verb: attach, nodes: 100, perNode: 10, storm: true, timed: true},
}

// job is a scenario with its nodes and volumes made.
type job struct {
	scenario
	work []volumes.Query
}

// cloud is one provider and the model of its API.
type cloud struct {
	name string
	// writeCap is the provider's default cap on concurrent writes, where that is
	// below what the cloud allows. The client is then also run with it lifted.
	writeCap int
	// oneWritePerNode means that a node takes one write at a time.
	oneWritePerNode bool
	// lacks says why a baseline does not exist for a verb, or returns "".
	lacks func(baseline, verb) string
	open  func(scenario) world
}

var clouds = []cloud{vsphereCloud, ebsCloud, azureCloud, gceCloud}

// world is one simulator, made inside a synctest bubble.
type world interface {
	Attach(volumes.NodeID, volumes.VolumeID) error
	Holders(volumes.VolumeID) (map[volumes.NodeID]string, bool)
	Traffic() volumestest.Traffic
	Close()

	// addNode creates the cluster's nth node, and addVolume a volume that fits it.
	addNode(n int) volumes.NodeID
	addVolume(n int, name string) volumes.VolumeID
	driver() (volumes.Driver, error)
	// connect returns the SDK as a baseline uses it.
	connect(ctx context.Context, b baseline, work []volumes.Query) (sdk, error)
	// startNeighbour takes half of each rate quota's refill until ctx ends.
	startNeighbour(ctx context.Context)
	// floor is the least that j can cost with at most writeCap writes under way,
	// or any number if that is zero.
	floor(j job, writeCap int) cost
}

// cost is what a job took. A floor has only calls and time.
type cost struct {
	calls, throttled int
	bytes            int64
	time             time.Duration
	byOp             map[string]int
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// everyPeriod calls fn now, and then at the start of each period of the clock.
func everyPeriod(ctx context.Context, period time.Duration, fn func()) {
	fn()
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(time.Until(time.Now().Truncate(period).Add(period))):
				fn()
			}
		}
	}()
}
