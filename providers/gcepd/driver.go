// Package gcepd attaches Google Compute Engine persistent disks and Hyperdisks,
// zonal and regional.
//
// Give a [Driver] to [volumes.New]. It verifies with one instances.list per zone,
// runs a VM's attaches and detaches in parallel within its operation queue, and
// names devices as the GCE PD CSI driver's node plugin expects.
package gcepd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"time"

	"cloud.google.com/go/compute/apiv1/computepb"
	"google.golang.org/api/option"

	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

const (
	providerName = "gcepd"
	// queueDepth is how many operations GCE lets wait on one VM:
	// https://github.com/kubernetes-sigs/gcp-compute-persistent-disk-csi-driver/pull/847
	queueDepth = 32
	// regionOperations is the default quota of concurrent operations of one type:
	// https://cloud.google.com/compute/operations-quota
	regionOperations = 500
	// lateEffect is how long a lost request may still reach the cloud. Google gives no
	// bound, so it is the client's default.
	lateEffect = 30 * time.Second
	// fanOut bounds the single reads that one call has in flight. At a round trip of 100 ms,
	// so many use a minute's default quota in ten seconds, so more would gain nothing.
	fanOut = 16
	// cacheTTL is how long a fact that can be learnt again is kept. It outlasts a rollout,
	// and one read an hour costs nothing.
	cacheTTL = time.Hour
	// cacheLimit bounds the entries of a cache that only saves calls. It is over five
	// minutes of writes at the default quota, and takes a few megabytes.
	cacheLimit = 10_000
)

// Options configure a [Driver]. Projects and zones come from the IDs, so only
// listing needs any.
type Options struct {
	_ struct{}
	// Scope is what [volumes.Client.List] covers. It limits no other call.
	Scope Scope
	// ConcurrentOperations is how many attaches, and how many detaches, may be under
	// way in one region of a project. The default is GCE's default quota, 500.
	ConcurrentOperations int
}

// Scope selects instances.
type Scope struct {
	_ struct{}
	// Project is a project's ID or number. Listing requires it.
	Project string
	// Zones are listed in parallel. With none, the whole project is listed.
	Zones []string
	// Labels must all be on an instance, with these values.
	Labels map[string]string
}

func (s Scope) validate() error {
	if s.Project == "" && len(s.Zones)+len(s.Labels) > 0 {
		return errors.New("Options.Scope has zones or labels but no Project")
	}
	if s.Project != "" && !isProject(s.Project) {
		return fmt.Errorf("Options.Scope.Project %q is not a project's ID or number", s.Project)
	}
	for _, zone := range s.Zones {
		if !isZone(zone) {
			return fmt.Errorf("Options.Scope.Zones: %q is not a zone's name", zone)
		}
	}
	if _, ok := s.Labels[""]; ok {
		return errors.New("Options.Scope.Labels has an empty key")
	}
	return nil
}

// Driver is the [volumes.Driver] for Compute Engine. Its methods are meant for a
// [volumes.Client].
type Driver struct {
	conn                 *connection
	scope                Scope
	concurrentOperations int

	// These merge the reads of concurrent writes.
	nodes     driverkit.Reader[readKey[nodeRef], *computepb.Instance]
	zoneNodes driverkit.Reader[nodeRef, *computepb.Instance]
	disks     driverkit.Reader[readKey[diskRef], *computepb.Disk]
	listings  driverkit.Reader[readKey[zoneRef], *activity]

	// These poll the operations that the server does not wait for.
	operations driverkit.Reader[operationRef, *computepb.Operation]
	// Attaches can be slow while detaches are not, so each kind has its own estimate.
	attachPoller, detachPoller driverkit.Poller

	attempts inFlight[*attempt]
	// running has the writes whose operations are being waited for.
	running inFlight[*write]

	refused refusedLists
	// zoneSizes is how many instances each zone's last listing came to, whole or not.
	zoneSizes driverkit.Cache[zoneRef, int]
	// activity is the latest that is known of each zone's operations.
	activity driverkit.Cache[zoneRef, *activity]
	// ended has the time at which an operation was first seen to be over, by its name.
	// One that is forgotten only costs a further read.
	ended driverkit.Cache[string, time.Time]
	// projectIDs maps project numbers to IDs.
	projectIDs driverkit.Cache[string, string]
}

var _ volumes.Driver = (*Driver)(nil)

// New returns a driver. opts may be nil. It makes no Compute call; unless
// clientOpts name credentials or an HTTP client, the SDK looks for Application
// Default Credentials now.
//
// clientOpts may be those of either Compute SDK, so an endpoint may end in a version, as
// in /compute/v1/. After a refusal the driver applies them afresh, at most once a minute,
// and so picks up a key file that has been replaced. The Timeout of an HTTP client should
// be zero or above two minutes, the length of a wait for an operation.
func New(ctx context.Context, opts *Options, clientOpts ...option.ClientOption) (*Driver, error) {
	opts = cmp.Or(opts, &Options{})
	if opts.ConcurrentOperations < 0 {
		return nil, fmt.Errorf("gcepd: Options.ConcurrentOperations is negative (%d)", opts.ConcurrentOperations)
	}
	scope := opts.Scope
	if err := scope.validate(); err != nil {
		return nil, fmt.Errorf("gcepd: %w", err)
	}
	scope.Zones = slices.Compact(slices.Sorted(slices.Values(scope.Zones)))
	scope.Labels = maps.Clone(scope.Labels)

	conn, err := connect(ctx, clientOpts)
	if err != nil {
		return nil, fmt.Errorf("gcepd: %w", err)
	}
	d := &Driver{conn: conn, scope: scope, concurrentOperations: cmp.Or(opts.ConcurrentOperations, regionOperations)}
	d.nodes.Fetch, d.nodes.Group = d.getNode, func(k readKey[nodeRef]) string { return k.group(string(k.ref.key())) }
	d.zoneNodes.Fetch, d.zoneNodes.Group = d.listNodes, nodeRef.path
	d.disks.Fetch, d.disks.Group = d.readDisks, func(k readKey[diskRef]) string { return k.group(path.Dir(string(k.ref.key()))) }
	d.listings.Fetch, d.listings.Group = d.fetchActivity, func(k readKey[zoneRef]) string { return k.group(k.ref.path()) }
	d.operations.Fetch, d.operations.Group = d.pollOperations, func(ref operationRef) string { return ref.node.path() }
	d.ended.Limit = cacheLimit
	return d, nil
}

// Info describes the driver.
func (d *Driver) Info() volumes.DriverInfo {
	return volumes.DriverInfo{
		Name:            providerName,
		Caps:            volumes.Caps{PerNode: queueDepth},
		ChangesPerGroup: d.concurrentOperations,
		// GCE itself refuses a second holder of a disk that cannot be shared.
		ConcurrentSharing: true,
		LateEffect:        lateEffect,
		PublishContext:    publishContext,
		CSI:               d.csi(),
		Identify:          d.identify,
		VolumeExists:      d.volumeExists,
		CheckMoves:        d.checkMoves,
		PowerOffCommand:   powerOffCommand,
	}
}

// Check refuses a forced detach, a forced attach of a zonal disk, and write
// access to a multi-zone volume.
func (d *Driver) Check(intent volumes.Intent) error {
	disk := splitDisk(intent.Volume)
	attach := intent.Action == volumes.ActionAttach
	switch {
	case intent.Options != nil:
		return volumes.NewError(volumes.ErrUnsupported, "gcepd takes no attach options", nil)
	case intent.Force && !attach:
		return volumes.NewError(volumes.ErrUnsupported, "GCE has no forced detach", nil)
	case intent.Force && !disk.regional:
		return volumes.NewError(volumes.ErrUnsupported, "only a regional disk, named in full, can be attached by force", nil)
	case attach && disk.location == multiZone && !intent.ReadOnly:
		return volumes.NewError(volumes.ErrUnsupported, "a multi-zone volume can only be attached read-only", nil)
	}
	return nil
}

// Locate makes no call, except to learn the ID behind a project number.
func (d *Driver) Locate(ctx context.Context, gate *volumes.Gate, key volumes.NodeKey) (volumes.Location, error) {
	node := splitNode(key)
	if err := d.learnProjectOfNode(ctx, gate, node); err != nil {
		return volumes.Location{}, err
	}
	node.project = d.projectID(node.project)
	return volumes.Location{Key: node.key(), Group: node.group()}, nil
}

// Release does nothing: the driver keeps nothing on the server, and none of its
// goroutines outlives a call, unless a token source hangs.
func (d *Driver) Release(context.Context, *volumes.Gate) error { return nil }
