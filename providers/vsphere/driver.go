// Package vsphere is the [volumes.Driver] for VMware vSphere.
//
// A node is a VM's BIOS UUID, bare or as the providerID "vsphere://<uuid>". A
// volume is a datastore path, such as "[ds1] kubevols/data.vmdk", or the ID of a
// First Class Disk, which is the volume handle of the vSphere CSI driver.
//
// After the first, a verify is one call per vCenter that returns only what has
// changed. Paths are attached with one reconfigure task per VM, and First Class
// Disks through CNS. No detach deletes a file.
package vsphere

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

const providerName = "vsphere"

// VCenter says how to reach one vCenter: through one Client for good, or through Host
// and Connect, for a program that connects late or replaces its client.
//
// A client is shared with its owner: the driver neither changes it nor logs it out. It
// should not send a request twice, as [vim25.Retry] can. If its RoundTripper is wrapped
// in anything but [Middleware], only a [driverkit.LimitedTransport] as its Transport
// limits the size of replies.
type VCenter struct {
	_      struct{}
	Client *vim25.Client
	// Login renews Client's session when it has expired, once for all callers.
	// If it is nil, calls fail until the owner logs in again.
	Login func(context.Context) error

	// Host is the vCenter's name or address, as in the URL of the clients that Connect
	// returns. The port may be left out.
	Host string
	// Connect returns a client that is logged in, which may be the same one as before. The
	// driver calls it, once for all callers, when it first needs the vCenter, and again when
	// the client's session has ended or it no longer trusts the server's certificate.
	//
	// While it fails, the vCenter's VMs are unknown, and no VM is reported gone. Wrap
	// govmomi's error with %w, so that a refused password is not tried again at once.
	Connect func(context.Context) (*vim25.Client, error)
}

// Options configure a [Driver]. A nil *Options means the defaults.
type Options struct {
	_ struct{}
	// Scope is what a listing covers. The default is every VM.
	Scope Scope
	// DisableIncremental makes each verify read all its nodes' devices, and each
	// attach the versions of all possible holders, instead of keeping property
	// collectors on each vCenter. One is still used while a task runs.
	DisableIncremental bool
	// DisksPerController is how many disks to put on a PVSCSI controller, up to
	// 63. The default is 15, which is also the most that other controllers, and
	// VMs older than hardware version 14, are given. CNS picks its own slots.
	DisksPerController int
	// BatchCNSAttach tries to attach all of a VM's First Class Disks in one CNS task
	// even on a vCenter older than 9.1. From that version on it is the default.
	BatchCNSAttach bool
	// RegisterDisks has every attach of a path do what a CSI publish always does: first
	// register the disk as a First Class Disk and set its keepAfterDeleteVm, or fail.
	// A disk without that flag is deleted with its VM.
	RegisterDisks bool
}

// Scope selects the VMs that a listing covers. Nodes that are asked for by ID
// are found wherever they are.
type Scope struct {
	_ struct{}
	// Folders are inventory paths, such as "/dc1/vm/kubernetes", of folders,
	// datacenters, clusters or resource pools. Each must exist on some vCenter.
	Folders []string
}

// AttachOptions are vSphere's settings for one [volumes.AttachRequest].
type AttachOptions struct {
	_ struct{}
	// DiskMode is persistent, which VM snapshots and backups include, or
	// independent_persistent, which they skip. The default is the first for an
	// unshared disk that is named by ID or published through CSI, and otherwise the
	// second. A disk that is attached already keeps its mode.
	DiskMode types.VirtualDiskMode
}

// Provider returns "vsphere".
func (AttachOptions) Provider() string { return providerName }

// Driver implements [volumes.Driver]. Pass it to [volumes.New].
type Driver struct {
	opts       Options
	vcenters   []*vcenter
	nodes      directory
	locator    driverkit.Reader[volumes.NodeKey, *place]
	identities identities
}

var _ volumes.Driver = (*Driver)(nil)

// New returns a driver for the VMs of one or more vCenters. It makes no call.
func New(vcenters []VCenter, opts *Options) (*Driver, error) {
	d := &Driver{}
	if opts != nil {
		d.opts = *opts
		d.opts.Scope.Folders = slices.Clone(opts.Scope.Folders)
	}
	if n := d.opts.DisksPerController; n < 0 || n > maxDisksPerPVSCSI {
		return nil, fmt.Errorf("vsphere: DisksPerController is %d; want 1 to %d, or 0 for the default", n, maxDisksPerPVSCSI)
	}
	d.opts.DisksPerController = cmp.Or(d.opts.DisksPerController, disksPerController)
	if slices.ContainsFunc(d.opts.Scope.Folders, func(path string) bool { return strings.Trim(path, "/ ") == "" }) {
		return nil, errors.New(`vsphere: Scope.Folders has an empty path; want one such as "/dc1/vm/kubernetes"`)
	}
	if len(vcenters) == 0 {
		return nil, errors.New("vsphere: no vCenter given")
	}
	for i, given := range vcenters {
		if err := d.addVCenter(given); err != nil {
			return nil, fmt.Errorf("vsphere: vCenter %d: %w", i, err)
		}
	}
	d.locator.Fetch = func(ctx context.Context, gate *volumes.Gate, keys []volumes.NodeKey) lookups {
		return d.lookup(ctx, gate, keys)
	}
	return d, nil
}

func (d *Driver) addVCenter(given VCenter) error {
	if err := given.validate(); err != nil {
		return err
	}
	vc := newVCenter(given, !d.opts.DisableIncremental)
	for _, other := range d.vcenters {
		if !strings.EqualFold(other.host, vc.host) {
			continue
		}
		if !vc.isKnownToDifferFrom(other) {
			return fmt.Errorf("%s is given twice", vc.host)
		}
		vc.name = fmt.Sprintf("%s#%d", vc.host, len(d.vcenters))
	}
	d.vcenters = append(d.vcenters, vc)
	return nil
}

func (v VCenter) validate() error {
	switch {
	case v.Connect == nil && v.Host != "":
		return errors.New("a Host needs a Connect function")
	case v.Connect == nil:
		return validateClient(v.Client)
	case v.Client != nil, v.Login != nil:
		return errors.New("want either Client and Login, or Host and Connect")
	case v.Host == "", strings.ContainsAny(v.Host, "/@ "), strings.ContainsFunc(v.Host, isUnprintable):
		// The value is left out, since a URL may hold a password.
		return errors.New(`want a Host such as "vcenter.example.com", with no scheme, user or path`)
	}
	return nil
}

func validateClient(client *vim25.Client) error {
	if client == nil || client.RoundTripper == nil || client.ServiceContent.SearchIndex == nil || client.ServiceContent.ViewManager == nil {
		return errors.New("want a Client from vim25.NewClient")
	}
	return nil
}

// Info implements [volumes.Driver].
func (d *Driver) Info() volumes.DriverInfo {
	return volumes.DriverInfo{
		Name:            providerName,
		Caps:            volumes.Caps{PerGroup: tasksPerVCenter},
		BatchesPerNode:  1,
		PublishContext:  publishContext,
		CSI:             d.csi(),
		Identify:        d.identify,
		VolumeExists:    d.volumeExists,
		CheckMoves:      d.checkMoves,
		PowerOffCommand: powerOffCommand,
		// Each shared attach is multi-writer or fails, so their order changes nothing.
		ConcurrentSharing: true,
	}
}

// Check implements [volumes.Driver]. A forced detach is an ordinary one, since
// vSphere never waits for the guest.
func (d *Driver) Check(intent volumes.Intent) error {
	var reason string
	switch mode := diskMode(intent); {
	case intent.Action != volumes.ActionAttach:
		return nil
	case isPinned(intent.Volume):
		reason = "a path with a disk's UUID names an attachment; attach by the path alone"
	case intent.ReadOnly:
		reason = "vSphere has no read-only attachment"
	case intent.Force:
		reason = "vSphere cannot take a disk from its holder; detach it first"
	case mode != types.VirtualDiskModePersistent && mode != types.VirtualDiskModeIndependent_persistent:
		reason = fmt.Sprintf("disk mode %q; want persistent or independent_persistent", mode)
	default:
		return nil
	}
	return volumes.NewError(volumes.ErrUnsupported, reason, nil)
}

// diskMode returns the mode to attach in.
func diskMode(intent volumes.Intent) types.VirtualDiskMode {
	opts, _ := driverkit.OptionsOf[AttachOptions](intent)
	asInTree := isPath(intent.Volume) && !isPublish(intent)
	if intent.Shared || asInTree {
		return cmp.Or(opts.DiskMode, types.VirtualDiskModeIndependent_persistent)
	}
	return cmp.Or(opts.DiskMode, types.VirtualDiskModePersistent)
}

// Release implements [volumes.Driver]. It destroys the driver's collectors and
// views, and leaves the sessions open.
func (d *Driver) Release(ctx context.Context, gate *volumes.Gate) error {
	errs := make([]error, len(d.vcenters))
	d.eachVCenter(ctx, gate, func(i int, c conn) {
		view, _ := c.tasks.current()
		c.closeTaskView(view)
		errs[i] = errors.Join(c.dropWhenFree(ctx, c.watch.lock, &c.watch.collector), c.dropWhenFree(ctx, c.holders.lock, &c.holders.collector), c.cleanUp(ctx))
	})
	return errors.Join(errs...)
}

// eachVCenter calls fn for all vCenters in parallel, even if ctx has ended. A panic
// reaches the caller.
func (d *Driver) eachVCenter(ctx context.Context, gate *volumes.Gate, fn func(int, conn)) {
	err := driverkit.Each(context.WithoutCancel(ctx), d.vcenters, 0, func(_ context.Context, vc *vcenter) error {
		fn(slices.Index(d.vcenters, vc), conn{vcenter: vc, gate: gate})
		return nil
	})
	if err != nil {
		panic(err)
	}
}
