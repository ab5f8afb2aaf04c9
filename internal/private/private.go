// Package private has the parts of package volumes that this module's own packages need,
// and that its users and the authors of drivers do not.
package private

import (
	"context"

	"github.com/attachkit/attachkit/internal/private/link"
	"github.com/attachkit/attachkit/volumes"
)

var (
	// Info returns what the driver told the client, with the default LateEffect if it gave
	// none. Its CSI is never nil, and must not be changed.
	Info = link.Info.(func(*volumes.Client) volumes.DriverInfo)

	// Driver returns the client's driver, for the methods that do no I/O.
	Driver = link.Driver.(func(*volumes.Client) volumes.Driver)

	// Identify returns a key that is the same for every spelling of one disk. The
	// node fills in whatever the ID leaves out. Most clouds need no call for it.
	Identify = link.Identify.(func(*volumes.Client, context.Context, volumes.NodeID, volumes.VolumeID) (volumes.VolumeKey, error))

	// ParseNode parses an ID as every call does, with no I/O.
	ParseNode = link.ParseNode.(func(*volumes.Client, volumes.NodeID) (volumes.NodeRef, error))

	// VerifyWithIgnored returns a Verify of one node that also asks about those entries of
	// an ignore list that may be among the node's disks, and about the malformed ones. It
	// does so only for a query with AllVolumes. Its cost does not grow with the list.
	VerifyWithIgnored = link.VerifyWithIgnored.(func(*volumes.Client, []volumes.VolumeID) func(context.Context, volumes.Query) volumes.NodeResult)

	// Publish returns the request with what its driver will find in [volumes.Intent] CSI.
	// The defaults and the devices may each be nil.
	Publish = link.Publish.(func(volumes.AttachRequest, volumes.AttachOptions, link.Devices) volumes.AttachRequest)
)
