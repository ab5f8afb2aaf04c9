package volumes

import (
	"context"
	"maps"

	"github.com/attachkit/attachkit/internal/private/link"
)

func init() {
	link.ParseNode = (*Client).parseNode
	link.Driver = func(c *Client) Driver { return c.driver }
	link.Info = func(c *Client) DriverInfo { return c.info }
	link.Identify, link.Publish = (*Client).identify, AttachRequest.published
}

// CSI is what a provider knows about its cloud's CSI driver: which volume
// attributes clusters rely on, and what the node plugin expects back. Package
// csicontroller acts on it, and it changes nothing for other callers of a
// [Client]. Every field is optional, and the functions are called concurrently.
type CSI struct {
	_ struct{}
	// ReadOnly reports that the cloud can attach read-only, so that a plugin
	// advertises PUBLISH_READONLY.
	ReadOnly bool

	// CannotList reports that the driver's List cannot work as it was set up, as when it
	// has no scope. A plugin that does not know the cluster then advertises no listing.
	CannotList bool

	// DetachAlwaysWrites reports that the driver sends a detach even if no read shows the
	// volume on the node. An unpublish with no node then goes only to the nodes where a
	// read shows it, so reads must show another process's pending attach.
	DetachAlwaysWrites bool

	// DeviceKey is the publish context's key for the [Attachment] Device, on a
	// cloud where the driver chooses devices and the node plugin finds disks by
	// them. Such a driver must heed [CSIAttach.RecordedDevices].
	DeviceKey string

	// Prepare adjusts the attach that a publish asks for, with no I/O. It may set
	// Force and CSI.Defaults, and nothing else. It refuses a publish with an error
	// that matches [ErrUnsupported].
	Prepare func(publish CSIPublish, attach *Intent) error

	// NeverAttached reports, with no I/O, a volume that is published without an
	// attach, such as a file share. Publishing it calls only Finish, unpublishing
	// it does nothing, and it is listed for as long as it is published.
	NeverAttached func(VolumeID) bool

	// Finish ends every publish, once the cloud shows the volume attached. It may
	// wait until the volume is usable, or refuse an attachment that the node
	// plugin could not mount. What it returns is added to the [DriverInfo]
	// PublishContext. For a volume that is never attached, the attachment is zero
	// and Finish returns the whole publish context.
	//
	// The context is the caller's. Finish is not retried, and the next publish
	// calls it again. It changes nothing in the cloud.
	Finish func(ctx context.Context, gate *Gate, publish CSIPublish, attachment Attachment) (map[string]string, error)

	// Pin returns, with no I/O, an ID for the very disk that a publish context was made
	// for, or "" if the volume's own ID says as much. A VolumeAttachment is unpublished
	// and listed by that ID, so that a disk is found after it has been renamed. A volume
	// that is never attached is not published if its disk is another publish's.
	Pin func(volume VolumeID, publishContext map[string]string) VolumeID

	// ListedAs returns, with no I/O, another ID that the sidecar may look for in a
	// listing after it has published the volume to the node, or "" if there is none.
	ListedAs func(NodeID, VolumeID) VolumeID
}

// CSIPublish is a ControllerPublishVolume request, with the IDs as the sidecar
// spells them.
type CSIPublish struct {
	_      struct{}
	Node   NodeID
	Volume VolumeID
	// ReadOnly is the request's own flag, whatever the access mode.
	ReadOnly bool
	// MultiNode is set for every MULTI_NODE access mode, and MultiWriter only for
	// MULTI_NODE_MULTI_WRITER.
	MultiNode, MultiWriter bool
	// Filesystem is set if the volume will be mounted, and not used as a raw device.
	Filesystem bool
	// VolumeContext holds the PersistentVolume's attributes. It must not be changed.
	VolumeContext map[string]string
}

// CSIAttach is the part of an attach that comes from a CSI publish, and is zero
// in any other. Its interfaces hold comparable values that are equal when a
// publish is repeated, so that the repeat joins the write that is running.
type CSIAttach struct {
	_ struct{}
	// Defaults is what the provider's [CSI] Prepare made of the volume context.
	// Where the request's Options has the same setting, Options wins.
	Defaults AttachOptions
	devices  link.Devices
}

func (r AttachRequest) published(defaults AttachOptions, devices link.Devices) AttachRequest {
	r.csi = CSIAttach{Defaults: defaults, devices: devices}
	return r
}

// RecordedDevices returns the node's devices that live attachments record: this
// volume's own, if it has one, and those of other volumes. They are spelled like
// an [Attachment] Device. A record outlives a detach made behind the cluster's
// back, and a node plugin would mount whichever disk it found there.
//
// A driver calls it each time that it chooses a device. It never chooses one of
// the others, and prefers own if that is free. There is no I/O.
func (a CSIAttach) RecordedDevices() (own string, others []string) {
	if a.devices == nil {
		return "", nil
	}
	return a.devices.RecordedDevices()
}

// PublishContext ends a CSI publish, and returns the publish context that the cloud's node
// plugin expects. Call it once the attach has succeeded. It runs the provider's [CSI] Finish,
// which may wait until the volume is usable, or refuse one that could not be mounted.
func (c *Client) PublishContext(ctx context.Context, publish CSIPublish, attachment Attachment) (map[string]string, error) {
	csi := c.info.CSI
	publishContext := map[string]string{}
	neverAttached := csi.NeverAttached != nil && csi.NeverAttached(publish.Volume)
	if c.info.PublishContext != nil && !neverAttached {
		maps.Copy(publishContext, c.info.PublishContext(attachment))
	}
	if csi.Finish == nil {
		return publishContext, nil
	}
	err := c.callDriver(ctx, func(ctx context.Context) error {
		more, err := csi.Finish(ctx, c.gate, publish, attachment)
		maps.Copy(publishContext, more)
		return err
	})
	if err != nil {
		return nil, err
	}
	return publishContext, nil
}

func (c *Client) identify(ctx context.Context, node NodeID, volume VolumeID) (VolumeKey, error) {
	nodeKey, key, err := c.parsePair(node, volume)
	if err != nil || c.info.Identify == nil {
		return key, err
	}
	err = c.callDriver(ctx, func(ctx context.Context) (err error) {
		key, err = c.info.Identify(ctx, c.gate, nodeKey, key)
		return err
	})
	return key, err
}

// VolumeExists asks the cloud for the volume itself. A cloud answers for another
// account's node as for a deleted one, so this tells a volume that is free of a gone node
// from one that these credentials cannot see. The node fills in whatever the ID leaves out.
// The error matches [ErrUnsupported] if the driver cannot tell.
func (c *Client) VolumeExists(ctx context.Context, node NodeID, volume VolumeID) (exists bool, err error) {
	nodeKey, key, err := c.parsePair(node, volume)
	if err != nil {
		return false, err
	}
	if c.info.VolumeExists == nil {
		return false, NewError(ErrUnsupported, "the driver cannot look up a volume", nil)
	}
	err = c.callDriver(ctx, func(ctx context.Context) (err error) {
		exists, err = c.info.VolumeExists(ctx, c.gate, nodeKey, key)
		return err
	})
	return exists && err == nil, err
}

func (c *Client) parsePair(node NodeID, volume VolumeID) (NodeKey, VolumeKey, error) {
	ref, err := c.parseNode(node)
	if err != nil {
		return "", "", err
	}
	key, err := c.parseVolume(ref.Key, volume)
	return ref.Key, key, err
}

// callDriver makes one call that Shutdown ends and waits for.
func (c *Client) callDriver(ctx context.Context, call func(context.Context) error) error {
	if err := c.begin(1); err != nil {
		return err
	}
	defer c.activity.done()
	ctx, cancel := c.untilClosed(ctx)
	defer cancel()
	err := c.guard(func() error { return call(withPurpose(ctx, purpose{onCaller: true})) })
	if err != nil && c.closing.Err() != nil {
		return ErrClosed
	}
	return classified(err)
}
