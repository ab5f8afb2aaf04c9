package ebs

import (
	"cmp"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// instance, volume and attachment are what the driver keeps of a read. They are
// not changed once they are shared. A nil one was not in the read, and their
// methods accept that.

type instance struct {
	id, name, zone, size, rootDevice string
	state                            types.InstanceStateName
	attachments                      []attachment
}

type volume struct {
	id, zone    string
	state       types.VolumeState
	multiAttach bool
	attachments []attachment
}

// attachment is an entry of either side that is not "detached".
type attachment struct {
	volume, instance, device string
	status                   string
	began                    time.Time
	deleteWithNode           bool
	// Only the volume's side has these. service holds the volume if no instance does.
	sizeBytes int64
	service   string
}

const statusDetached = "detached"

func newInstance(from *types.Instance) *instance {
	i := &instance{
		id: aws.ToString(from.InstanceId), name: aws.ToString(from.PrivateDnsName),
		size: string(from.InstanceType), rootDevice: aws.ToString(from.RootDeviceName),
		attachments: make([]attachment, 0, len(from.BlockDeviceMappings)),
	}
	if from.State != nil {
		i.state = from.State.Name
	}
	if from.Placement != nil {
		i.zone = aws.ToString(from.Placement.AvailabilityZone)
	}
	for _, mapping := range from.BlockDeviceMappings {
		if ebs := mapping.Ebs; ebs != nil && ebs.VolumeId != nil && ebs.Status != statusDetached {
			i.attachments = append(i.attachments, attachment{
				volume: *ebs.VolumeId, instance: i.id, device: aws.ToString(mapping.DeviceName), status: string(ebs.Status),
				began: aws.ToTime(ebs.AttachTime), deleteWithNode: aws.ToBool(ebs.DeleteOnTermination),
			})
		}
	}
	return i
}

func newVolume(from *types.Volume) *volume {
	v := &volume{
		id: aws.ToString(from.VolumeId), zone: aws.ToString(from.AvailabilityZone),
		state: from.State, multiAttach: aws.ToBool(from.MultiAttachEnabled),
	}
	for _, a := range from.Attachments {
		if a.State != statusDetached {
			v.attachments = append(v.attachments, attachment{
				volume: v.id, instance: aws.ToString(a.InstanceId), device: aws.ToString(a.Device), status: string(a.State),
				began: aws.ToTime(a.AttachTime), deleteWithNode: aws.ToBool(a.DeleteOnTermination),
				sizeBytes: int64(aws.ToInt32(from.Size)) << 30,
				service:   cmp.Or(aws.ToString(a.AssociatedResource), aws.ToString(a.InstanceOwningService)),
			})
		}
	}
	return v
}

func (i *instance) nodeState() volumes.NodeState {
	if i == nil {
		return volumes.NodeGone
	}
	switch i.state {
	case types.InstanceStateNameRunning:
		return volumes.NodeRunning
	case types.InstanceStateNameStopped:
		return volumes.NodeStopped
	case types.InstanceStateNameTerminated:
		return volumes.NodeGone
	default:
		return volumes.NodeChanging
	}
}

// ending reports a state that an instance never leaves alive, so that even a
// stale read of it is true.
func (i *instance) ending() bool {
	return i != nil && (i.state == types.InstanceStateNameShuttingDown || i.state == types.InstanceStateNameTerminated)
}

// witnesses reports whether the instance's side says anything by not listing a
// volume. An instance that is missing or ending may list none and still hold some.
func (i *instance) witnesses() bool { return i != nil && !i.ending() }

func (i *instance) attachmentOf(volumeID string) *attachment {
	if i == nil {
		return nil
	}
	return findVolume(i.attachments, volumeID)
}

func findVolume(attachments []attachment, volumeID string) *attachment {
	for n := range attachments {
		if attachments[n].volume == volumeID {
			return &attachments[n]
		}
	}
	return nil
}

// bootsFrom falls back on the usual root names if the instance was not read.
func (i *instance) bootsFrom(a *attachment) bool {
	switch {
	case a == nil:
		return false
	case i == nil || i.rootDevice == "":
		return slotOf(a.device) == rootSlot
	default:
		return slotOf(a.device) == slotOf(i.rootDevice)
	}
}

func (v *volume) attachmentTo(instanceID string) *attachment {
	if v == nil {
		return nil
	}
	for n := range v.attachments {
		if v.attachments[n].instance == instanceID {
			return &v.attachments[n]
		}
	}
	return nil
}

// state is Unknown for a status that EC2 did not have when this was written.
func (a *attachment) state() volumes.State {
	if a == nil {
		return volumes.Detached
	}
	switch a.status {
	case "attaching":
		return volumes.Attaching
	case "attached":
		return volumes.Attached
	case "detaching", "busy":
		return volumes.Detaching
	default:
		return volumes.Unknown
	}
}

// view returns a node with no disks yet.
func (d *Driver) view(id string, i *instance) volumes.NodeView {
	view := volumes.NodeView{Key: volumes.NodeKey(id), State: i.nodeState(), Instance: volumes.Instance{ID: volumes.NodeID(id)}}
	if i != nil {
		view.Instance.Name, view.Instance.Type = i.name, i.size
		view.Instance.Region, view.Instance.Zone = d.region, i.zone
	}
	return view
}

func (i *instance) disk(a *attachment) volumes.Disk {
	disk := volumes.Disk{
		Key: volumes.VolumeKey(a.volume), State: a.state(), Boot: i.bootsFrom(a),
		Attachment: volumes.Attachment{Device: a.device, SizeBytes: a.sizeBytes, DeleteWithNode: a.deleteWithNode},
	}
	if disk.State == volumes.Unknown {
		disk.Err = problem(backoff.Transient, "the attachment is in the unknown state %q", a.status)
	}
	return disk
}
