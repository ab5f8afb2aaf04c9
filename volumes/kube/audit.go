package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/attachkit/attachkit/volumes"
)

// AuditOptions tune [Audit].
type AuditOptions struct {
	_ struct{}
	// Drivers are the CSI drivers whose volumes are this cloud's disks. The
	// default is the provider's [CSIDrivers], or all drivers if it has none.
	Drivers []string
}

// AuditReport is where a cluster and its cloud disagree. Each list is sorted.
type AuditReport struct {
	_ struct{}
	// Missing are the attachments that say attached while the cloud says detached
	// or detaching.
	Missing []Finding
	// Dangling are the disks that no attachment accounts for: any data disk on one
	// of the cluster's nodes, and a PersistentVolume's disk on any other VM.
	Dangling []Finding
	// Unknown is what could not be told, each with its Err.
	Unknown []Finding
	// Confirmed counts the attachments that the cloud bears out, and Changing
	// those that are being attached or detached.
	Confirmed, Changing int
	// OtherDrivers names the CSI drivers whose attachments were not judged.
	OtherDrivers []string
}

// Finding is one entry in an [AuditReport]. Fields that do not apply, or are not
// known, are empty.
type Finding struct {
	_ struct{}
	// NodeName, PersistentVolume and VolumeAttachment are names in the cluster.
	NodeName, PersistentVolume, VolumeAttachment string

	Node      volumes.NodeID
	Volume    volumes.VolumeID
	NodeState volumes.NodeState
	State     volumes.State
	Err       error
}

var errMaybeAccounted = errors.New("it may belong to a VolumeAttachment that could not be checked")

// Audit compares a snapshot's VolumeAttachments with the cloud: one listing, and
// one bulk read of whatever that leaves in doubt. opts may be nil. The error is
// non-nil only if the cloud answered for no node at all.
//
// An attach or a detach that began after the snapshot was taken shows as a
// finding, so act only on those that a second audit repeats.
func Audit(ctx context.Context, client *volumes.Client, snapshot Snapshot, opts *AuditOptions) (AuditReport, error) {
	if client == nil {
		return AuditReport{}, errNilClient
	}
	var o AuditOptions
	if opts != nil {
		o = *opts
	}
	drivers := driversFor(client, o.Drivers)
	machines := snapshot.machines(drivers)
	cloud, listErr := client.List(ctx, &volumes.ListOptions{Known: knownOf(machines)})

	a := auditor{volumeNames: map[string]string{}, unchecked: map[string]bool{}}
	for i := range snapshot.PersistentVolumes {
		pv := &snapshot.PersistentVolumes[i]
		if s := sourceOf(&pv.Spec.PersistentVolumeSource); drivers.owns(s) {
			a.volumeNames[looseKey(s.id)] = pv.Name
		}
	}
	inCluster := make(map[volumes.NodeID]bool, len(machines))
	for _, m := range machines {
		inCluster[m.id] = true
		if m.err != nil {
			a.judgeMachine(m, volumes.NodeResult{Err: m.err})
		} else {
			a.judgeMachine(m, cloud.Nodes[m.id])
		}
	}
	answered := false
	for id, node := range cloud.Nodes {
		answered = answered || node.Err == nil
		if !inCluster[id] {
			a.judgeOutsider(id, node)
		}
	}
	if listErr != nil {
		a.Unknown = append(a.Unknown, Finding{Err: fmt.Errorf("VMs outside the cluster may be left out: %w", listErr)})
	}
	a.sort()
	if !answered {
		return a.AuditReport, cmp.Or(listErr, cloud.Err())
	}
	return a.AuditReport, nil
}

// knownOf names other drivers' volumes too, so that the disks of a driver that
// runs under an unusual name are not taken for dangling.
func knownOf(machines []*machine) []volumes.Query {
	known := make([]volumes.Query, 0, len(machines))
	for _, m := range machines {
		if m.err != nil {
			continue
		}
		query := volumes.Query{Node: m.id}
		for _, a := range m.attachments {
			if a.err == nil {
				query.Volumes = append(query.Volumes, a.volume)
			}
		}
		known = append(known, query)
	}
	return known
}

type auditor struct {
	AuditReport
	volumeNames map[string]string // PersistentVolumes, by loose key
	unchecked   map[string]bool   // PersistentVolumes whose attachment is Unknown
}

func (a *auditor) judgeMachine(m *machine, node volumes.NodeResult) {
	unknown := len(a.Unknown)
	named := make(map[volumes.VolumeID]bool, len(m.attachments))
	for _, attachment := range m.attachments {
		named[attachment.volume] = true
		if !attachment.foreign {
			a.judgeAttachment(m, attachment, node)
		} else if !slices.Contains(a.OtherDrivers, attachment.Spec.Attacher) {
			a.OtherDrivers = append(a.OtherDrivers, attachment.Spec.Attacher)
		}
	}
	allChecked := len(a.Unknown) == unknown
	if node.Err != nil && allChecked {
		a.Unknown = append(a.Unknown, Finding{NodeName: m.name, Node: m.id, Err: node.Err})
	}
	for id := range node.Volumes {
		if !named[id] {
			f := a.diskFinding(m.id, id, node)
			f.NodeName = m.name
			a.addUnaccounted(f, allChecked)
		}
	}
}

func (a *auditor) judgeAttachment(m *machine, attachment resolvedAttachment, node volumes.NodeResult) {
	result := node.Volumes[attachment.volume]
	f := Finding{
		NodeName: attachment.Spec.NodeName, VolumeAttachment: attachment.Name,
		PersistentVolume: volumeNameOf(attachment.VolumeAttachment),
		Node:             m.id, Volume: attachment.volume, NodeState: node.State, State: result.State,
		Err: cmp.Or(attachment.err, node.Err, result.Err),
	}
	switch {
	case f.Err != nil:
		a.unchecked[f.PersistentVolume] = true
		a.Unknown = append(a.Unknown, f)
	case !isSettled(attachment.VolumeAttachment) || f.State == volumes.Attaching:
		a.Changing++
	case f.State == volumes.Attached:
		a.Confirmed++
	default:
		a.Missing = append(a.Missing, f)
	}
}

// judgeOutsider looks for the cluster's disks on a VM that it does not know.
func (a *auditor) judgeOutsider(id volumes.NodeID, node volumes.NodeResult) {
	if node.Err != nil {
		a.Unknown = append(a.Unknown, Finding{Node: id, Err: node.Err})
	}
	for volume := range node.Volumes {
		if f := a.diskFinding(id, volume, node); f.PersistentVolume != "" {
			a.addUnaccounted(f, !a.unchecked[f.PersistentVolume])
		}
	}
}

func (a *auditor) diskFinding(id volumes.NodeID, volume volumes.VolumeID, node volumes.NodeResult) Finding {
	keys, result := looseKeysOf(volume), node.Volumes[volume]
	return Finding{
		PersistentVolume: cmp.Or(a.volumeNames[keys[0]], a.volumeNames[keys[1]]),
		Node:             id, Volume: volume, NodeState: node.State, State: result.State, Err: result.Err,
	}
}

func (a *auditor) addUnaccounted(f Finding, certain bool) {
	if f.Err == nil && certain {
		a.Dangling = append(a.Dangling, f)
		return
	}
	f.Err = cmp.Or(f.Err, errMaybeAccounted)
	a.Unknown = append(a.Unknown, f)
}

func (a *auditor) sort() {
	slices.Sort(a.OtherDrivers)
	for _, list := range [][]Finding{a.Missing, a.Dangling, a.Unknown} {
		slices.SortFunc(list, func(x, y Finding) int {
			return cmp.Or(cmp.Compare(x.NodeName, y.NodeName), cmp.Compare(x.Node, y.Node),
				cmp.Compare(x.Volume, y.Volume), cmp.Compare(x.VolumeAttachment, y.VolumeAttachment))
		})
	}
}
