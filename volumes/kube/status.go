package kube

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/attachkit/attachkit/volumes"
)

// DrainStatus says what a node still holds. The zero value is neither drained
// nor safe to delete.
type DrainStatus struct {
	_ struct{}
	// Verified reports that the cloud was read. If not, Remaining has only what
	// the cluster knows of.
	Verified bool
	// NodeState is the VM's power state. A stopped VM keeps its volumes, and its
	// pods never end by themselves.
	NodeState volumes.NodeState
	// Remaining are the volumes that are not off the node yet.
	Remaining []Volume
	// Ignored are the volumes that are on the node and are not waited for.
	Ignored []Volume

	partial bool // about some of the node's volumes only
}

// Volume is one volume in a drain. Fields that do not apply are empty.
type Volume struct {
	_  struct{}
	ID volumes.VolumeID
	// PersistentVolume and VolumeAttachment are names in the cluster.
	PersistentVolume, VolumeAttachment string
	// Pods are the node's unfinished pods that use it, other than DaemonSets'.
	Pods []types.NamespacedName
	// Cloud is what the cloud said. It is Unknown, with no error, where the cloud
	// was not asked, as for the volumes of other storage systems.
	Cloud volumes.VolumeResult
	// AtRisk marks an ignored volume that deleting the VM would destroy, or might, and that
	// is ignored only because no drain moves it: a DaemonSet's, or a local PersistentVolume.
	AtRisk bool
	// Reason says in words why the volume is listed.
	Reason string

	doomed          bool // deleting the VM as it is would destroy it, or might
	detachRequested bool // its VolumeAttachment is being deleted
	arriving        bool // it is detached, and its VolumeAttachment asks for an attach
}

// Drained reports whether every volume that is waited for is off the node.
func (s DrainStatus) Drained() bool { return s.Verified && len(s.Remaining) == 0 }

// SafeToDelete reports whether the node is drained and no volume is AtRisk.
func (s DrainStatus) SafeToDelete() bool {
	return s.Drained() && !s.partial && len(s.atRisk()) == 0
}

// String explains the status in a line that is short and stable enough for a
// condition's message.
func (s DrainStatus) String() string {
	switch {
	case s.Drained() && s.partial:
		return "the volumes waited for are off the node"
	case s.SafeToDelete() && len(s.Ignored) > 0:
		return "nothing remains but " + describe(s.Ignored)
	case s.SafeToDelete():
		return "no volume remains"
	case s.Drained():
		return "deleting the VM would destroy " + describe(s.atRisk())
	case s.Verified:
		return fmt.Sprintf("VM %v, with %s", s.NodeState, describe(s.Remaining))
	case len(s.Remaining) > 0:
		return "VM not read, with at least " + describe(s.Remaining)
	default:
		return "VM not read"
	}
}

// heldInCluster reports whether a pod or a VolumeAttachment still ties any
// remaining volume to the node.
func (s DrainStatus) heldInCluster() bool {
	return slices.ContainsFunc(s.Remaining, Volume.heldInCluster)
}

func (s DrainStatus) atRisk() []Volume {
	return slices.DeleteFunc(slices.Clone(s.Ignored), func(v Volume) bool { return !v.AtRisk })
}

// isSettling reports whether a detach is under way, or an attach may be. Only the attach shows
// whether its disk will die with the VM.
func (s DrainStatus) isSettling() bool {
	arriving := func(v Volume) bool { return v.arriving }
	return slices.ContainsFunc(s.Remaining, Volume.isLeaving) || slices.ContainsFunc(slices.Concat(s.Remaining, s.Ignored), arriving)
}

func (s DrainStatus) doomed() []Volume {
	return slices.DeleteFunc(slices.Concat(s.Remaining, s.Ignored), func(v Volume) bool { return !v.doomed })
}

func (v Volume) name() string { return cmp.Or(v.PersistentVolume, string(v.ID), v.VolumeAttachment) }

// describe counts the volumes and names the first few.
func describe(list []Volume) string {
	const maxNamed = 3
	var parts []string
	for _, v := range list[:min(len(list), maxNamed)] {
		parts = append(parts, fmt.Sprintf("%s (%s)", v.name(), v.Reason))
	}
	text := strings.Join(parts, ", ")
	if len(list) > maxNamed {
		text += fmt.Sprintf(" and %d more", len(list)-maxNamed)
	}
	if len(list) == 1 {
		return "1 volume: " + text
	}
	return fmt.Sprintf("%d volumes: %s", len(list), text)
}

func sortVolumes(list []Volume) {
	slices.SortFunc(list, func(a, b Volume) int {
		return cmp.Or(cmp.Compare(a.name(), b.name()), cmp.Compare(a.ID, b.ID))
	})
}

// brief shortens text from elsewhere to fit a status line.
func brief(text string) string { return volumes.NewError(nil, text, nil).Error() }
