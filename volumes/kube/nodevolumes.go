package kube

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/attachkit/attachkit/volumes"
)

// target is the node, and optionally the volumes, that one check or wait covers.
type target struct {
	node *corev1.Node
	id   volumes.NodeID
	// registered reports that the informer had the Node at the start.
	registered bool
	// deletedAsItIs reports that the VM is to be deleted with whatever is on it, so that it
	// matters for every volume whether it would survive that.
	deletedAsItIs bool
	// only, unless nil, narrows it to some PersistentVolumes. Their sources are
	// taken at the start, since the objects may be deleted before the disks are off.
	only map[string]source
}

func (d *Drainer) targetOf(node *corev1.Node) target {
	return target{node: node, id: vmOf(node), registered: d.cluster.nodes.get(node.Name) != nil}
}

// nodeVolumes is what the cluster says of a target's volumes at one moment.
type nodeVolumes struct {
	*Drainer
	target
	entries map[entryKey]*entry
}

// entryKey has one field set, chosen so that a pod's volume and its
// VolumeAttachment get the same key.
type entryKey struct{ persistentVolume, inlineDisk, attachment string }

type entry struct {
	Volume
	attachment     *storagev1.VolumeAttachment
	inCloud        bool // the cloud can be asked about it
	daemonSet      bool // a DaemonSet's pod uses it
	local          bool // its data is on the VM's own storage
	toleratesTaint bool // a pod that stays when the Node is out of service uses it
}

func (d *Drainer) volumesOf(t target) *nodeVolumes {
	nv := &nodeVolumes{Drainer: d, target: t, entries: map[entryKey]*entry{}}
	for name, s := range t.only {
		nv.entry(entryKey{persistentVolume: name}, s)
	}
	for _, pod := range d.cluster.pods.by(byNode, t.node.Name) {
		if !isFinished(pod) {
			nv.addPod(pod)
		}
	}
	for _, attachment := range d.cluster.attachments.by(byNode, t.node.Name) {
		nv.addAttachment(attachment)
	}
	nv.addLocalVolumes()
	maps.DeleteFunc(nv.entries, func(key entryKey, e *entry) bool {
		_, wanted := t.only[key.persistentVolume]
		leftOut := t.only != nil && !wanted
		// Another storage system's volume needs no detach unless it has a VolumeAttachment.
		needsNoDetach := !e.inCloud && e.attachment == nil
		atStake := e.local && t.only == nil
		if needsNoDetach && !atStake {
			return true
		}
		return leftOut
	})
	return nv
}

func (nv *nodeVolumes) entry(key entryKey, s source) *entry {
	e := nv.entries[key]
	if e == nil {
		e = &entry{Volume: Volume{ID: s.id, PersistentVolume: key.persistentVolume}, inCloud: nv.drivers.owns(s)}
		nv.entries[key] = e
	}
	return e
}

func (nv *nodeVolumes) addPod(pod *corev1.Pod) {
	owner := metav1.GetControllerOfNoCopy(pod)
	name := types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
	use := func(e *entry) {
		e.toleratesTaint = e.toleratesTaint || staysWhenOutOfService(pod)
		if owner != nil && owner.Kind == "DaemonSet" {
			e.daemonSet = true
		} else if !slices.Contains(e.Pods, name) {
			e.Pods = append(e.Pods, name)
		}
	}
	for _, claim := range claimsOf(pod) {
		for _, pv := range nv.cluster.volumes.by(byClaim, claim) {
			e := nv.entry(entryKey{persistentVolume: pv.Name}, sourceOf(&pv.Spec.PersistentVolumeSource))
			e.local = isOnItsUsersVM(pv)
			use(e)
		}
	}
	for i := range pod.Spec.Volumes {
		if inline := inlineSourceOf(&pod.Spec.Volumes[i]); inline.id != "" {
			use(nv.entry(entryKey{inlineDisk: matchKey(inline.id)}, inline))
		}
	}
}

func (nv *nodeVolumes) addAttachment(attachment *storagev1.VolumeAttachment) {
	key := entryKey{persistentVolume: volumeNameOf(attachment)}
	// With no ID the attachment is waited for all the same, and its disk is one of
	// those that the cloud lists.
	id, _ := AttachmentVolumeID(attachment, nv.cluster.volumes.get(key.persistentVolume))
	switch {
	case key.persistentVolume != "":
	case id != "":
		key.inlineDisk = matchKey(id)
	default:
		key.attachment = attachment.Name
	}
	e := nv.entry(key, source{attachment.Spec.Attacher, id})
	e.attachment, e.VolumeAttachment = attachment, attachment.Name
}

// query asks about every volume that the cluster has on the node, which is how a
// disk is recognised in any spelling.
func (nv *nodeVolumes) query() volumes.Query {
	query := volumes.Query{Node: nv.id, AllVolumes: nv.only == nil}
	for _, e := range nv.entries {
		if e.inCloud {
			query.Volumes = append(query.Volumes, e.ID)
		}
	}
	return query
}

// status combines the cloud's answer with the cluster's state. The answer may be
// older than that state, and then lacks some volumes.
func (nv *nodeVolumes) status(vm volumes.NodeResult) DrainStatus {
	status := DrainStatus{Verified: vm.Err == nil, NodeState: vm.State, partial: nv.only != nil}
	entries := slices.Collect(maps.Values(nv.entries))
	named := make(map[volumes.VolumeID]bool, len(entries))
	for _, e := range entries {
		named[e.ID] = named[e.ID] || e.inCloud
	}
	// An entry of the ignore list and a volume of the cluster's are one disk if they
	// have the same device and state on the node. A disk that only the cloud knows of
	// is never matched like that, since cloned vSphere disks share a Device.
	ignoredSlots, namedSlots := map[slot]bool{}, map[slot]bool{}
	for id, result := range vm.Volumes {
		switch s := slotOf(result); {
		case s.Device == "":
		case named[id]:
			namedSlots[s] = true
		case nv.ignored[id]:
			ignoredSlots[s] = true
		}
	}
	for id, result := range vm.Volumes {
		// Such an entry is in the answer only because it was asked about, and is no further disk.
		unreadOrNamed := result.Err != nil || namedSlots[slotOf(result)]
		askedOnly := nv.ignored[id] && unreadOrNamed
		if !named[id] && !askedOnly && nv.only == nil {
			entries = append(entries, &entry{Volume: Volume{ID: id, PersistentVolume: nv.volumeNameOf(id)}, inCloud: true})
		}
	}
	for _, e := range entries {
		v := e.Volume
		if e.inCloud {
			v.Cloud = vm.Volumes[v.ID]
		}
		if e.attachment == nil && len(v.Pods) == 0 && v.Cloud.State == volumes.Detached {
			continue
		}
		onlyLocal := e.local && e.attachment == nil
		if onlyLocal && vm.State == volumes.NodeGone {
			continue
		}
		// Whatever disk a malformed ID was meant for is among those that the cloud lists.
		namesNoDisk := errors.Is(v.Cloud.Err, volumes.ErrInvalidID)
		cloudWouldDestroy := e.inCloud && !namesNoDisk && !outlivesVM(v.Cloud)
		v.doomed = e.local || cloudWouldDestroy
		attachWanted := e.attachment != nil && e.attachment.DeletionTimestamp == nil
		v.arriving = attachWanted && v.Cloud.State == volumes.Detached && vm.State != volumes.NodeGone
		listedOtherwise := named[v.ID] && ignoredSlots[slotOf(v.Cloud)]
		switch {
		case nv.ignored[v.ID] || listedOtherwise || nv.ignoredByRule(v):
			v.Reason, v.doomed, v.arriving = "on the ignore list", false, false
			status.Ignored = append(status.Ignored, v)
		case onlyLocal:
			v.Reason, v.AtRisk = "stored on the VM", true
			status.Ignored = append(status.Ignored, v)
		case e.daemonSet && len(v.Pods) == 0:
			mayNotSurvive := e.inCloud && !survivesVM(v.Cloud)
			v.Reason, v.AtRisk = "used by a DaemonSet", e.local || mayNotSurvive || v.arriving
			status.Ignored = append(status.Ignored, v)
		default:
			v.Reason = reasonFor(v, e.attachment)
			v.detachRequested = e.attachment != nil && e.attachment.DeletionTimestamp != nil
			status.Remaining = append(status.Remaining, v)
		}
	}
	sortVolumes(status.Remaining)
	sortVolumes(status.Ignored)
	return status
}

func (nv *nodeVolumes) ignoredByRule(v Volume) bool {
	return nv.opts.IgnoreIf != nil && nv.opts.IgnoreIf(nv.node, v)
}

// slot is a disk's device, mode and state on a node. It is the same for every
// spelling of the disk.
type slot struct {
	volumes.Attachment
	state volumes.State
}

func slotOf(result volumes.VolumeResult) slot { return slot{result.Attachment, result.State} }

// survivesVM reports whether the cloud shows that deleting the VM spares the disk.
// While an attach or a detach is under way, its settings may not be readable.
func survivesVM(result volumes.VolumeResult) bool {
	attachedAndKept := result.State == volumes.Attached && !result.DeleteWithNode
	return result.State == volumes.Detached || attachedAndKept
}

// outlivesVM is survivesVM for a VM that nothing will change any more, where an attach or a
// detach may be stuck for ever. The read has the disk's settings if it has its device.
func outlivesVM(result volumes.VolumeResult) bool {
	stuckAndKept := result.Err == nil && result.Device != "" && !result.DeleteWithNode
	return survivesVM(result) || stuckAndKept
}

func (nv *nodeVolumes) volumeNameOf(listed volumes.VolumeID) string {
	for _, key := range matchKeysOf(listed) {
		for _, pv := range nv.cluster.volumes.by(byDisk, key) {
			if nv.drivers.owns(sourceOf(&pv.Spec.PersistentVolumeSource)) {
				return pv.Name
			}
		}
	}
	return ""
}

func (d *Drainer) volumesWithName(name string) (ids []volumes.VolumeID) {
	for _, pv := range d.cluster.volumes.by(byDiskName, name) {
		if s := sourceOf(&pv.Spec.PersistentVolumeSource); d.drivers.owns(s) {
			ids = append(ids, s.id)
		}
	}
	return ids
}

func isFinished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func reasonFor(v Volume, attachment *storagev1.VolumeAttachment) string {
	var cloud string
	switch {
	case v.Cloud.Err != nil:
		cloud = v.Cloud.Err.Error() + ", "
	case v.Cloud.State == volumes.Detached:
		cloud = "detached in the cloud, "
	case v.Cloud.State != volumes.Unknown:
		cloud = "still " + v.Cloud.State.String() + ", "
	}
	switch {
	case len(v.Pods) > 0:
		return cloud + "used by pod " + v.Pods[0].String()
	case attachment == nil:
		return cloud + "no VolumeAttachment"
	case attachment.Status.DetachError != nil:
		return cloud + "detach failed: " + cmp.Or(brief(attachment.Status.DetachError.Message), "no message")
	case attachment.DeletionTimestamp != nil:
		return cloud + "detach requested"
	default:
		return cloud + "detach not requested yet"
	}
}

// heldInCluster reports whether a pod or an attachment still ties the volume to the node.
func (v Volume) heldInCluster() bool { return len(v.Pods) > 0 || v.VolumeAttachment != "" }

// heldInCloud reports whether the cloud was asked, and did not say detached.
func (v Volume) heldInCloud() bool {
	onTheVM := v.Cloud.State != volumes.Detached && v.Cloud.State != volumes.Unknown
	return v.Cloud.Err != nil || onTheVM
}

// isLeaving reports whether a detach is under way, or Kubernetes holds it done.
func (v Volume) isLeaving() bool {
	cloudLags := v.PersistentVolume != "" && !v.heldInCluster()
	return v.detachRequested || v.Cloud.State == volumes.Detaching || cloudLags
}
