package gcepd

import (
	"context"
	"maps"
	"slices"

	"cloud.google.com/go/compute/apiv1/computepb"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// maxDiskGets is how many disks in one place are read singly, which spares
	// the quota for filters.
	maxDiskGets = 2
	// namesPerFilter keeps a filter of the longest names under GCE's 4 KB.
	namesPerFilter = 50
)

// diskReads holds what was read of some disks. One that does not exist has
// neither a Value nor an Err.
type diskReads map[diskRef]batching.Result[*computepb.Disk]

// readDisks lists the disks that are many in one place, and gets the rest, along
// with any that a list left out.
func (a *applier) readDisks(ctx context.Context, refs []diskRef) diskReads {
	unread := map[diskRef]bool{}
	byPlace := map[diskRef][]diskRef{}
	for _, ref := range refs {
		if place := (diskRef{ref.project, ref.place, "", ref.regional}); !unread[ref] {
			unread[ref], byPlace[place] = true, append(byPlace[place], ref)
		}
	}
	var lists [][]diskRef
	for place, disks := range byPlace {
		if len(disks) > maxDiskGets && !diskCall(place, "list").filterSpent(a.gate) {
			lists = slices.AppendSeq(lists, slices.Chunk(disks, namesPerFilter))
		}
	}

	reads := diskReads{}
	for _, list := range batching.Chunks(ctx, lists, 1, fanOut, func(ctx context.Context, disks [][]diskRef) ([]*computepb.Disk, error) {
		return a.api.diskPage(ctx, a.gate.Read, disks[0])
	}) {
		// A list that is overloaded or throttled is not split into gets.
		class := backoff.ClassOf(list.Err)
		fatal := (class == backoff.Throttled || class == backoff.Transient) && refusalOf(list.Err).condition != filterQuotaSpent
		for _, ref := range list.Items[0] {
			i := slices.IndexFunc(list.Value, func(disk *computepb.Disk) bool { return disk.GetName() == ref.name })
			switch {
			case fatal:
				reads[ref] = batching.Result[*computepb.Disk]{Err: list.Err}
			case i >= 0:
				reads[ref] = batching.Result[*computepb.Disk]{Value: list.Value[i]}
			default:
				continue
			}
			delete(unread, ref)
		}
	}
	for _, get := range batching.Chunks(ctx, slices.Collect(maps.Keys(unread)), 1, fanOut, func(ctx context.Context, ref []diskRef) (*computepb.Disk, error) {
		return a.api.getDisk(ctx, a.gate.Read, ref[0])
	}) {
		reads[get.Items[0]] = batching.Result[*computepb.Disk]{Value: get.Value, Err: get.Err}
	}
	return reads
}

// source is the disk that an attach is for, or why it cannot be made.
type source struct {
	ref diskRef
	err error
}

// findSources reads the disks that some attaches are for. GCE would let a
// read-only or multi-writer disk be shared whether or not the caller meant it, so
// the holders have to be checked first.
func (a *applier) findSources(ctx context.Context, attaches []*volumes.Change) map[*volumes.Change]source {
	sources := map[*volumes.Change]source{}
	// A second round looks for the regional disk that a bare name may mean.
	for round := 0; len(attaches) > 0; round++ {
		var refs []diskRef
		var asked []*volumes.Change
		for _, change := range attaches {
			ref := splitDisk(change.Volume).candidates(a.node)[round]
			ref.project = a.projectID(ref.project)
			if err := a.checkPlace(ref); err != nil {
				sources[change] = source{err: err}
			} else {
				refs, asked = append(refs, ref), append(asked, change)
			}
		}
		reads := a.readDisks(ctx, refs)
		attaches = nil
		for i, change := range asked {
			switch read := reads[refs[i]]; {
			case read.Err != nil:
				sources[change] = source{err: read.Err}
			case read.Value != nil:
				sources[change] = a.checkSource(change.Intent, refs[i], read.Value)
			case round == 0 && splitDisk(change.Volume).bare():
				attaches = append(attaches, change)
			default:
				sources[change] = source{err: volumes.ErrVolumeNotFound}
			}
		}
	}
	return sources
}

// checkPlace refuses a disk that its ID shows to be out of the node's reach.
func (a *applier) checkPlace(ref diskRef) error {
	switch {
	case ref.project != a.node.project && !isNumber(ref.project) && !isNumber(a.node.project):
		return volumes.NewError(volumes.ErrIncompatible, "the disk is in project "+ref.project+" and the node in "+a.node.project, nil)
	case ref.regional && ref.place != a.node.region(), !ref.regional && ref.place != a.node.zone:
		return volumes.NewError(volumes.ErrIncompatible, "the disk is in "+ref.place+" and the node in "+a.node.zone, nil)
	}
	return nil
}

func (a *applier) checkSource(intent volumes.Intent, ref diskRef, disk *computepb.Disk) source {
	a.learnProject(ref.project, disk.GetSelfLink())
	ref.project = a.projectID(ref.project)
	if err := a.checkPlace(ref); err != nil {
		return source{err: err}
	}
	inZone := func(link string) bool { return lastSegment(link) == a.node.zone }
	if replicas := disk.GetReplicaZones(); len(replicas) > 0 && !slices.ContainsFunc(replicas, inZone) {
		return source{err: volumes.NewError(volumes.ErrIncompatible, "the disk has no replica in "+a.node.zone, nil)}
	}
	if holders := a.others(usersOf(disk)); len(holders) > 0 && !intent.Shared && !intent.Force {
		return source{err: &volumes.HeldError{Holders: holders}}
	}
	return source{ref: ref}
}

func usersOf(disk *computepb.Disk) (users []nodeRef) {
	for _, link := range disk.GetUsers() {
		users = append(users, splitNode(volumes.NodeKey(trimLink(link))))
	}
	return users
}

// isSelf compares zones and names only, since a disk's users are all in its
// project, however that is spelled.
func (a *applier) isSelf(node nodeRef) bool {
	return node.zone == a.node.zone && node.name == a.node.name
}

func (a *applier) others(nodes []nodeRef) (ids []volumes.NodeID) {
	for _, node := range nodes {
		if !a.isSelf(node) {
			ids = append(ids, volumes.NodeID(node.key()))
		}
	}
	slices.Sort(ids)
	return ids
}

// heldError names the holders after the cloud refused a disk as in use. The
// refusal's text serves if the disk cannot be read or shows none.
func (a *applier) heldError(ctx context.Context, ref diskRef, cause error) error {
	disk, _ := a.api.getDisk(ctx, a.gate.Read, ref)
	holders := a.others(usersOf(disk))
	if len(holders) == 0 {
		holders = a.others(nodesIn(refusalOf(cause).message))
	}
	return &volumes.HeldError{Holders: holders, Cause: cause}
}
