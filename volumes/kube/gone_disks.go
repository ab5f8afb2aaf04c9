package kube

import (
	"context"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/attachkit/attachkit/volumes"
)

// maxDiskLookups bounds the calls that look for one of a VM's disks. Usually the first finds it.
const maxDiskLookups = 3

// errNoDiskToLookUp is for a VM that is not vouched for, and has volumes to lose all the same.
var errNoDiskToLookUp = inDoubt("and never has, and none of its volumes is a disk that could be looked up; "+
	"if the VM is deleted, delete its Node and any local volume's claim, or else %s", checkAccountHint)

// isVouchedFor reports whether the credentials have shown the VM or one of its disks.
func (s sighting) isVouchedFor() bool { return s.wasShown() || s.diskShown }

// doubtDisks requires the credentials to show one of a gone VM's disks, if it has any. When a
// second account's Nodes all fell silent before the first read, nothing else tells them from
// an evicted pool.
func doubtDisks(ctx context.Context, client *volumes.Client, vm volumes.NodeID, disks []volumes.VolumeID) (err error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	for _, disk := range disks[:min(len(disks), maxDiskLookups)] {
		exists, lookupErr := client.VolumeExists(ctx, vm, disk)
		switch {
		case exists || errors.Is(lookupErr, volumes.ErrUnsupported):
			return nil
		case lookupErr != nil:
			err = inDoubt("and its disks could not be looked up: %w", lookupErr)
		case err == nil:
			err = inDoubt("nor its disks; %s", checkAccountHint)
		}
	}
	return err
}

// mayHaveAttached is false for an attach that has only failed, whose disk may not exist anywhere.
func mayHaveAttached(attachment *storagev1.VolumeAttachment) bool {
	return attachment.Status.Attached || attachment.Status.AttachError == nil
}

// disksOf returns the cloud's disks that a Node's VolumeAttachments put on it.
func (d *Drainer) disksOf(node *corev1.Node) (disks []volumes.VolumeID) {
	for _, e := range d.volumesOf(d.targetOf(node)).entries {
		if e.inCloud && e.attachment != nil && mayHaveAttached(e.attachment) {
			disks = append(disks, e.ID)
		}
	}
	slices.Sort(disks)
	return disks
}

// usesOtherStorage reports whether a Node has a volume that is not one of the cloud's disks.
// Some kinds, such as iSCSI, have no VolumeAttachment.
func (d *Drainer) usesOtherStorage(node *corev1.Node) bool {
	for _, e := range d.volumesOf(d.targetOf(node)).entries {
		if !e.inCloud && e.attachment != nil && mayHaveAttached(e.attachment) {
			return true
		}
	}
	isOther := func(pv *corev1.PersistentVolume) bool {
		return !d.drivers.owns(sourceOf(&pv.Spec.PersistentVolumeSource))
	}
	namesOther := func(claim string) bool { return slices.ContainsFunc(d.cluster.volumes.by(byClaim, claim), isOther) }
	return slices.ContainsFunc(d.cluster.pods.by(byNode, node.Name), func(pod *corev1.Pod) bool {
		return !isFinished(pod) && slices.ContainsFunc(claimsOf(pod), namesOther)
	})
}

// disksInStatus is disksOf for a caller that has only the Node. The attach-detach controller
// names each volume there as kubernetes.io/csi/DRIVER^HANDLE.
func (d driverSet) disksInStatus(node *corev1.Node) (disks []volumes.VolumeID) {
	for _, attached := range node.Status.VolumesAttached {
		name, isCSI := strings.CutPrefix(string(attached.Name), "kubernetes.io/csi/")
		driver, handle, _ := strings.Cut(name, "^")
		if s := (source{driver, volumes.VolumeID(handle)}); isCSI && d.owns(s) {
			disks = append(disks, s.id)
		}
	}
	return disks
}
