package kube

import (
	"cmp"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/attachkit/attachkit/volumes"
)

// target is what one check or wait is about.
type target struct {
	node *corev1.Node
	id   volumes.NodeID
	// only, unless nil, narrows it to some PersistentVolumes. Their sources are
	// taken at the start, since the objects may be deleted before the disks are off.
	only map[string]source
}

// ledger is what the cluster says of a target's volumes at one moment.
type ledger struct {
	*Drainer
	target
	entries map[entryKey]*entry
}

// entryKey has one field set, so that a pod's volume meets its attachment.
type entryKey struct{ persistentVolume, inlineDisk, attachment string }

type entry struct {
	Volume
	attachment *storagev1.VolumeAttachment
	inCloud    bool // the cloud can be asked about it
	daemonSet  bool // a DaemonSet's pod uses it
}

func (d *Drainer) ledgerOf(t target) *ledger {
	l := &ledger{Drainer: d, target: t, entries: map[entryKey]*entry{}}
	for name, s := range t.only {
		l.entry(entryKey{persistentVolume: name}, s)
	}
	for _, pod := range d.cluster.pods.by(byNode, t.node.Name) {
		if pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed {
			l.addPod(pod)
		}
	}
	for _, attachment := range d.cluster.attachments.by(byNode, t.node.Name) {
		l.addAttachment(attachment)
	}
	maps.DeleteFunc(l.entries, func(key entryKey, e *entry) bool {
		_, wanted := t.only[key.persistentVolume]
		// Without an attachment, another system's volume is not the attachable kind.
		return t.only != nil && !wanted || !e.inCloud && e.attachment == nil
	})
	return l
}

func (l *ledger) entry(key entryKey, s source) *entry {
	e := l.entries[key]
	if e == nil {
		e = &entry{Volume: Volume{ID: s.id, PersistentVolume: key.persistentVolume}, inCloud: l.drivers.owns(s)}
		l.entries[key] = e
	}
	return e
}

func (l *ledger) addPod(pod *corev1.Pod) {
	owner := metav1.GetControllerOfNoCopy(pod)
	name := types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
	use := func(e *entry) {
		if owner != nil && owner.Kind == "DaemonSet" {
			e.daemonSet = true
		} else if !slices.Contains(e.Pods, name) {
			e.Pods = append(e.Pods, name)
		}
	}
	useClaim := func(claim string) {
		for _, pv := range l.cluster.volumes.by(byClaim, pod.Namespace+"/"+claim) {
			use(l.entry(entryKey{persistentVolume: pv.Name}, sourceOf(&pv.Spec.PersistentVolumeSource)))
		}
	}
	for i := range pod.Spec.Volumes {
		v := &pod.Spec.Volumes[i]
		switch inline := inlineSourceOf(v); {
		case v.PersistentVolumeClaim != nil:
			useClaim(v.PersistentVolumeClaim.ClaimName)
		case v.Ephemeral != nil:
			useClaim(pod.Name + "-" + v.Name)
		case inline.id != "":
			use(l.entry(entryKey{inlineDisk: looseKey(inline.id)}, inline))
		}
	}
}

func (l *ledger) addAttachment(attachment *storagev1.VolumeAttachment) {
	key := entryKey{persistentVolume: volumeNameOf(attachment)}
	// With no ID the attachment is waited for all the same, and its disk is one of
	// those that the cloud lists.
	id, _ := AttachmentVolumeID(attachment, l.cluster.volumes.get(key.persistentVolume))
	switch {
	case key.persistentVolume != "":
	case id != "":
		key.inlineDisk = looseKey(id)
	default:
		key.attachment = attachment.Name
	}
	e := l.entry(key, source{attachment.Spec.Attacher, id})
	e.attachment, e.VolumeAttachment = attachment, attachment.Name
}

// query asks about everything that the ledger and the ignore list name, which is
// how a disk is recognised in any spelling.
func (l *ledger) query() volumes.Query {
	query := volumes.Query{Node: l.id, AllVolumes: l.only == nil, Volumes: slices.Clone(l.opts.Ignore)}
	for _, e := range l.entries {
		if e.inCloud {
			query.Volumes = append(query.Volumes, e.ID)
		}
	}
	return query
}

// judge sets the cloud's answer beside the ledger. The answer may be older than
// the ledger, and then lacks some of its volumes.
func (l *ledger) judge(node volumes.NodeResult) DrainStatus {
	status := DrainStatus{Verified: node.Err == nil, NodeState: node.State, partial: l.only != nil}
	entries := slices.Collect(maps.Values(l.entries))
	named, devices := map[volumes.VolumeID]bool{}, map[string]bool{}
	for _, e := range entries {
		if e.inCloud {
			named[e.ID], devices[node.Volumes[e.ID].Device] = true, true
		}
	}
	for id, result := range node.Volumes {
		// The ignore list's IDs are in the answer because they were asked about.
		echo := slices.Contains(l.opts.Ignore, id) && (result.Err != nil || devices[result.Device])
		if !named[id] && !echo && l.only == nil {
			entries = append(entries, &entry{Volume: Volume{ID: id, PersistentVolume: l.volumeNameOf(id)}, inCloud: true})
		}
	}
	for _, e := range entries {
		v := e.Volume
		if e.inCloud {
			v.Cloud = node.Volumes[v.ID]
		}
		if e.attachment == nil && len(v.Pods) == 0 && v.Cloud.State == volumes.Detached {
			continue
		}
		switch {
		case l.ignores(v, node):
			v.Reason = "on the ignore list"
			status.Ignored = append(status.Ignored, v)
		case e.daemonSet && len(v.Pods) == 0:
			v.Reason, v.AtRisk = "used by a DaemonSet", v.Cloud.DeleteWithNode || v.Cloud.Err != nil
			status.Ignored = append(status.Ignored, v)
		default:
			v.Reason = reasonFor(v, e.attachment)
			status.Remaining = append(status.Remaining, v)
		}
	}
	sortVolumes(status.Remaining)
	sortVolumes(status.Ignored)
	return status
}

func (l *ledger) volumeNameOf(listed volumes.VolumeID) string {
	for _, key := range looseKeysOf(listed) {
		for _, pv := range l.cluster.volumes.by(byDisk, key) {
			if l.drivers.owns(sourceOf(&pv.Spec.PersistentVolumeSource)) {
				return pv.Name
			}
		}
	}
	return ""
}

// ignores applies the caller's list and function. Two spellings are one disk if
// the node has both on one device.
func (l *ledger) ignores(v Volume, node volumes.NodeResult) bool {
	listed := slices.ContainsFunc(l.opts.Ignore, func(id volumes.VolumeID) bool {
		return id == v.ID || v.Cloud.Device != "" && v.Cloud.Device == node.Volumes[id].Device
	})
	return listed || l.opts.IgnoreIf != nil && l.opts.IgnoreIf(l.node, v)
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

// clusterHolds reports whether a pod or an attachment still ties the volume to the node.
func (v Volume) clusterHolds() bool { return len(v.Pods) > 0 || v.VolumeAttachment != "" }

// cloudHolds reports whether the cloud was asked, and did not say detached.
func (v Volume) cloudHolds() bool {
	return v.Cloud.Err != nil || v.Cloud.State != volumes.Detached && v.Cloud.State != volumes.Unknown
}
