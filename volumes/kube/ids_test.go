package kube_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/kube"
)

func TestVolumeIDs(t *testing.T) {
	const azureURI = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d"
	for want, source := range map[volumes.VolumeID]corev1.PersistentVolumeSource{
		"handle":                 {CSI: &corev1.CSIPersistentVolumeSource{VolumeHandle: "handle"}},
		"aws://us-east-1a/vol-1": {AWSElasticBlockStore: &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://us-east-1a/vol-1"}},
		azureURI:                 {AzureDisk: &corev1.AzureDiskVolumeSource{DiskName: "d", DataDiskURI: azureURI}},
		"pd-1":                   {GCEPersistentDisk: &corev1.GCEPersistentDiskVolumeSource{PDName: "pd-1"}},
		"[ds] kubevols/v.vmdk":   {VsphereVolume: &corev1.VsphereVirtualDiskVolumeSource{VolumePath: "[ds] kubevols/v.vmdk"}},
		"":                       {NFS: &corev1.NFSVolumeSource{}},
	} {
		pv := newPV("pv", "", "")
		pv.Spec.PersistentVolumeSource = source
		inline := &storagev1.VolumeAttachment{}
		inline.Spec.Source.InlineVolumeSpec = &pv.Spec
		check := func(got volumes.VolumeID, err error) {
			if got != want || (err != nil) != (want == "") {
				t.Errorf("got %q, %v; want %q", got, err, want)
			}
		}
		check(kube.VolumeID(pv))
		check(kube.AttachmentVolumeID(newAttachment("node", pv), pv))
		check(kube.AttachmentVolumeID(inline, nil))
	}
}

func TestMissingIDsAreNamed(t *testing.T) {
	attachment := newAttachment("node", newPV("pv", testDriver, "handle"))
	csiNode := newCSINode("node", testDriver, "id")
	for _, c := range []struct {
		err  error
		want string
	}{
		{errorOf(kube.NodeID(nil)), "nil"},
		{errorOf(kube.NodeID(newNode("node", " "))), "Node node has no providerID"},
		{errorOf(kube.CSINodeID(nil, testDriver)), "nil"},
		{errorOf(kube.CSINodeID(&csiNode, "other")), "no ID for driver other"},
		{errorOf(kube.VolumeID(nil)), "nil"},
		{errorOf(kube.AttachmentNodeID(nil)), "nil"},
		{errorOf(kube.AttachmentNodeID(attachment)), "no saved node ID"},
		{errorOf(kube.AttachmentVolumeID(nil, nil)), "nil"},
		{errorOf(kube.AttachmentVolumeID(attachment, nil)), "PersistentVolume pv of"},
		{errorOf(kube.AttachmentVolumeID(attachment, newPV("other", testDriver, "other"))), "PersistentVolume pv of"},
		{errorOf(kube.AttachmentVolumeID(&storagev1.VolumeAttachment{}, nil)), "names no volume"},
	} {
		wantError(t, c.err, []error{volumes.ErrInvalidID}, c.want)
	}
}

func newCSINode(name, driver, id string) (node storagev1.CSINode) {
	node.Name, node.Spec.Drivers = name, []storagev1.CSINodeDriver{{Name: "nfs.csi.k8s.io", NodeID: name}, {Name: driver, NodeID: id}}
	return node
}
