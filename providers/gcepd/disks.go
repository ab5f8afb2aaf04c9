package gcepd

import (
	"context"
	"maps"
	"slices"
	"strings"

	"cloud.google.com/go/compute/apiv1/computepb"

	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

type diskResults = map[readKey[diskRef]]batching.Result[*computepb.Disk]

// readDisks is the Fetch of Driver.disks. A disk that does not exist has neither a
// Value nor an Err.
func (d *Driver) readDisks(ctx context.Context, gate *volumes.Gate, keys []readKey[diskRef]) diskResults {
	location, read := keys[0].ref, keys[0].through(gate)
	list := diskCall(location, "list")
	return driverkit.ReadParts(ctx, slices.Chunk(keys, namesPerFilter), fanOut, func(ctx context.Context, keys []readKey[diskRef]) (diskResults, error) {
		byName := make(map[string]readKey[diskRef], len(keys))
		for _, key := range keys {
			byName[key.ref.name] = key
		}
		disks := driverkit.Collection[readKey[diskRef], *computepb.Disk]{
			Key: func(disk *computepb.Disk) readKey[diskRef] { return byName[disk.GetName()] },
			Get: func(ctx context.Context, key readKey[diskRef]) (*computepb.Disk, error) {
				return d.conn.getDisk(ctx, read, key.ref)
			},
		}
		if d.refused.allowsByName(list) {
			filter := nameFilter(slices.Sorted(maps.Keys(byName)))
			disks.Page = func(ctx context.Context, token string) ([]*computepb.Disk, string, error) {
				page, err := d.conn.diskPage(ctx, read, location, filter, token)
				return page.GetItems(), page.GetNextPageToken(), d.refused.orGets(list, filter, err)
			}
		}
		return disks.Read(ctx, keys), nil
	})
}

// readDisk returns nil, and no error, for a disk that does not exist. Concurrent
// callers share requests, which are spaced as the node's region needs.
func (d *Driver) readDisk(ctx context.Context, gate *volumes.Gate, node nodeRef, ref diskRef, poll bool) (*computepb.Disk, error) {
	ref.project = d.projectID(ref.project)
	reading := d.disks.Read(ctx, gate, readKey[diskRef]{ref, poll}, d.spacing(node))
	if reading.Err != nil {
		return nil, reading.Err
	}
	d.learnProject(ref.project, reading.Value.GetSelfLink())
	return reading.Value, nil
}

// firstDisk returns the first of the candidates that exists, or a nil disk.
func (d *Driver) firstDisk(ctx context.Context, gate *volumes.Gate, node nodeRef, candidates []diskRef, poll bool) (diskRef, *computepb.Disk, error) {
	for _, ref := range candidates {
		if disk, err := d.readDisk(ctx, gate, node, ref, poll); disk != nil || err != nil {
			return ref, disk, err
		}
	}
	return diskRef{}, nil, nil
}

// lookUpDisk reads the disk that an attach of key to the node would be for, and
// refuses one that is out of the node's reach.
func (d *Driver) lookUpDisk(ctx context.Context, gate *volumes.Gate, node nodeRef, key volumes.VolumeKey, poll bool) (diskRef, *computepb.Disk, error) {
	candidates := splitDisk(key).candidates(node)
	if err := d.checkReach(node, &candidates[0]); err != nil {
		return diskRef{}, nil, err
	}
	ref, disk, err := d.firstDisk(ctx, gate, node, candidates, poll)
	switch replicas := replicaZonesOf(disk); {
	case err != nil:
		return ref, nil, err
	case disk == nil:
		return ref, nil, volumes.NewError(volumes.ErrVolumeNotFound, checkTheID, nil)
	case len(replicas) > 0 && !slices.Contains(replicas, node.zone):
		return ref, nil, incompatible("the disk has no replica in " + node.zone + "; use a node in " + strings.Join(replicas, " or "))
	}
	err = d.checkReach(node, &ref)
	return ref, disk, err
}

func replicaZonesOf(disk *computepb.Disk) (zones []string) {
	for _, link := range disk.GetReplicaZones() {
		zones = append(zones, lastSegment(link))
	}
	return zones
}

// checkReach refuses a disk whose ID shows it to be out of the node's reach. It
// replaces a project number that is known.
func (d *Driver) checkReach(node nodeRef, ref *diskRef) error {
	ref.project, node.project = d.projectID(ref.project), d.projectID(node.project)
	home := node.zone
	if ref.regional {
		home = node.region()
	}
	// A number that is not yet known may stand for either project.
	otherProject := ref.project != node.project && !isNumber(ref.project) && !isNumber(node.project)
	switch {
	case otherProject:
		return incompatible("the disk is in project " + ref.project + " and the node in " + node.project + "; use a node in the disk's project")
	case ref.location != home:
		return incompatible("the disk is in " + ref.location + " and the node in " + node.zone + "; use a node in " + ref.location)
	}
	return nil
}

// findSource is lookUpDisk for an attach. It also refuses one that this driver can never
// make, or if any node but the given ones holds the disk. GCE would share a read-only or
// multi-writer disk whether or not the caller meant it to.
func (d *Driver) findSource(ctx context.Context, gate *volumes.Gate, intent volumes.Intent, poll bool, node nodeRef, leaving ...nodeRef) (diskRef, *computepb.Disk, error) {
	ref, disk, err := d.lookUpDisk(ctx, gate, node, intent.Volume, poll)
	switch holders := except(usersOf(disk), append(leaving, node)...); {
	case err != nil:
	case needsCustomerKey(disk):
		err = volumes.NewError(volumes.ErrUnsupported, "the disk needs a customer-supplied encryption key; use a disk whose key is in Cloud KMS", nil)
	case intent.Force && disk.GetAccessMode() == readWriteMany:
		err = volumes.NewError(volumes.ErrUnsupported, "GCE cannot attach a multi-writer disk by force; share it, or detach it from its holders", nil)
	case len(holders) > 0 && isExclusive(intent):
		err = &volumes.HeldError{Holders: holders}
	}
	return ref, disk, err
}

func needsCustomerKey(disk *computepb.Disk) bool {
	key := disk.GetDiskEncryptionKey()
	return key.GetSha256() != "" && key.GetKmsKeyName() == ""
}

func usersOf(disk *computepb.Disk) (users []nodeRef) {
	for _, link := range disk.GetUsers() {
		users = append(users, splitNode(volumes.NodeKey(trimLink(link))))
	}
	return users
}

// is compares zones and names only, since a disk's users are all in its project,
// however that is spelled.
func (n nodeRef) is(other nodeRef) bool { return n.zone == other.zone && n.name == other.name }

func except(nodes []nodeRef, excepted ...nodeRef) (ids []volumes.NodeID) {
	for _, node := range nodes {
		if !slices.ContainsFunc(excepted, node.is) {
			ids = append(ids, volumes.NodeID(node.key()))
		}
	}
	slices.Sort(ids)
	return ids
}

// heldError names the holders after the cloud refused a disk as in use. The
// refusal's text serves if the disk cannot be read or shows none. It may also name
// something that is no VM, such as a snapshot being made.
func (a *attempt) heldError(ctx context.Context, ref diskRef, cause error) error {
	disk, _ := a.conn.getDisk(ctx, a.gate.Read, ref)
	message := refusalOf(cause).message
	holders := except(usersOf(disk), a.node)
	if len(holders) == 0 {
		holders = except(nodesIn(message), a.node)
	}
	if _, user, _ := strings.Cut(message, " used by "); len(holders) == 0 && collectionOf(user) != "" {
		return cause
	}
	return &volumes.HeldError{Holders: holders, Cause: cause}
}
