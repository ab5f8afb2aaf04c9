package kube

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A local volume's only copy is on its VM's own storage. It needs no detach, and the cloud
// knows nothing of it. It is a local or hostPath volume, or one that a driver such as TopoLVM
// has pinned to a single Node.

// addLocalVolumes adds the claimed volumes that are pinned to the node, whether or not a pod
// uses them. Their data is as much at stake after the pod has been evicted.
func (nv *nodeVolumes) addLocalVolumes() {
	labels := nv.lastLabels()
	add := func(pv *corev1.PersistentVolume, pins func(corev1.NodeSelectorRequirement) bool) {
		s := sourceOf(&pv.Spec.PersistentVolumeSource)
		if claimOf(pv) != "" && !nv.drivers.owns(s) && !hasOptedOut(pv) && everyTermHas(pv, pins) {
			nv.entry(entryKey{persistentVolume: pv.Name}, s).local = true
		}
	}
	for _, name := range slices.Compact([]string{nv.node.Name, labels[corev1.LabelHostname]}) {
		for _, pv := range nv.cluster.volumes.by(byPinnedValue, name) {
			add(pv, func(r corev1.NodeSelectorRequirement) bool {
				// With no labels to go by, any label may have had the Node's name.
				mayHaveName := isNameKey(r.Key) || labels[r.Key] == name || len(labels) == 0
				return mayHaveName && soleValue(r) == name
			})
		}
	}
	for key, value := range labels {
		pinned := nv.cluster.volumes.by(byPinnedValue, labelPin(key, value))
		if len(pinned) == 0 || nv.sharesLabel(key, value) {
			continue
		}
		for _, pv := range pinned {
			add(pv, func(r corev1.NodeSelectorRequirement) bool { return r.Key == key && soleValue(r) == value })
		}
	}
}

// lastLabels returns the Node's labels, or those that it was last seen with. A VM can outlive its Node.
func (nv *nodeVolumes) lastLabels() map[string]string {
	if len(nv.node.Labels) > 0 {
		return nv.node.Labels
	}
	if departed := nv.cluster.departedNode(nv.node.Name); departed != nil {
		return departed.Labels
	}
	return nil
}

func (nv *nodeVolumes) sharesLabel(key, value string) bool {
	return slices.ContainsFunc(nv.cluster.nodes.all(), func(other *corev1.Node) bool {
		return other.Name != nv.node.Name && other.Labels[key] == value
	})
}

func (nv *nodeVolumes) hasLocalVolume() bool {
	for _, e := range nv.entries {
		if e.local {
			return true
		}
	}
	return false
}

// isOnItsUsersVM reports whether a volume is stored on the VM of any pod that uses it.
func isOnItsUsersVM(pv *corev1.PersistentVolume) bool {
	localSource := pv.Spec.Local != nil || pv.Spec.HostPath != nil
	return localSource && !hasOptedOut(pv)
}

func affinityTerms(pv *corev1.PersistentVolume) []corev1.NodeSelectorTerm {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return nil
	}
	return pv.Spec.NodeAffinity.Required.NodeSelectorTerms
}

// soleValue returns the one value that a requirement allows, or "".
func soleValue(r corev1.NodeSelectorRequirement) string {
	if r.Operator == corev1.NodeSelectorOpIn && len(r.Values) == 1 {
		return r.Values[0]
	}
	return ""
}

func isNameKey(key string) bool { return key == metav1.ObjectNameField || key == corev1.LabelHostname }

// labelPin is an index key that no Node's name can equal.
func labelPin(key, value string) string { return key + "=" + value }

// pinnedValues returns the values that may be the name of a volume's only Node. A local or
// hostPath volume may be pinned by any other label too, where another's would be a zone.
func pinnedValues(pv *corev1.PersistentVolume) (values []string) {
	for _, term := range affinityTerms(pv) {
		for _, r := range slices.Concat(term.MatchFields, term.MatchExpressions) {
			value := soleValue(r)
			if value == "" {
				continue
			}
			values = append(values, value)
			if isOnItsUsersVM(pv) && !isNameKey(r.Key) {
				values = append(values, labelPin(r.Key, value))
			}
		}
	}
	return values
}

// everyTermHas reports whether every term of a volume's affinity has such a requirement.
func everyTermHas(pv *corev1.PersistentVolume, wanted func(corev1.NodeSelectorRequirement) bool) bool {
	return !slices.ContainsFunc(affinityTerms(pv), func(term corev1.NodeSelectorTerm) bool {
		return !slices.ContainsFunc(slices.Concat(term.MatchFields, term.MatchExpressions), wanted)
	})
}
