package kube

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/attachkit/attachkit/internal/private"
	"github.com/attachkit/attachkit/volumes"
)

const (
	ebsDriver     = "ebs.csi.aws.com"
	azureDriver   = "disk.csi.azure.com"
	gceDriver     = "pd.csi.storage.gke.io"
	vsphereDriver = "csi.vsphere.vmware.com"

	// nodeIDAnnotation is where external-attacher saves a VolumeAttachment's node ID.
	nodeIDAnnotation = "csi.alpha.kubernetes.io/node-id"
)

// CSIDrivers returns the names of the usual CSI drivers for a client's
// [volumes.Client.Provider], or nil for a provider that it does not know.
func CSIDrivers(provider string) []string {
	switch provider {
	case "ebs":
		return []string{ebsDriver, "ebs.csi.eks.amazonaws.com"}
	case "azuredisk":
		return []string{azureDriver}
	case "gcepd":
		return []string{gceDriver}
	case "vsphere":
		return []string{vsphereDriver}
	default:
		return nil
	}
}

// NodeID returns a node's providerID. Like the other ID functions, it fails with
// [volumes.ErrInvalidID] if the object has no such ID.
func NodeID(node *corev1.Node) (volumes.NodeID, error) {
	if node == nil {
		return "", noID("the Node is nil")
	}
	if strings.TrimSpace(node.Spec.ProviderID) == "" {
		return "", noID("Node %s has no providerID", node.Name)
	}
	return volumes.NodeID(node.Spec.ProviderID), nil
}

// CSINodeID returns the ID that a CSI driver registered for a node.
func CSINodeID(node *storagev1.CSINode, driver string) (volumes.NodeID, error) {
	if node == nil {
		return "", noID("the CSINode is nil")
	}
	for _, registered := range node.Spec.Drivers {
		if registered.Name == driver && registered.NodeID != "" {
			return volumes.NodeID(registered.NodeID), nil
		}
	}
	return "", noID("CSINode %s has no ID for driver %s", node.Name, driver)
}

// VolumeID returns a PersistentVolume's CSI volume handle, whatever the driver,
// or the disk named by its awsElasticBlockStore, azureDisk, gcePersistentDisk or
// vsphereVolume.
func VolumeID(pv *corev1.PersistentVolume) (volumes.VolumeID, error) {
	if pv == nil {
		return "", noID("the PersistentVolume is nil")
	}
	if id := sourceOf(&pv.Spec.PersistentVolumeSource).id; id != "" {
		return id, nil
	}
	return "", noID("PersistentVolume %s names no CSI volume or cloud disk", pv.Name)
}

// AttachmentNodeID returns the node ID that external-attacher saved on a
// VolumeAttachment. It outlives the Node.
func AttachmentNodeID(attachment *storagev1.VolumeAttachment) (volumes.NodeID, error) {
	if attachment == nil {
		return "", noID("the VolumeAttachment is nil")
	}
	if id := attachment.Annotations[nodeIDAnnotation]; id != "" {
		return volumes.NodeID(id), nil
	}
	return "", noID("VolumeAttachment %s has no saved node ID", attachment.Name)
}

// AttachmentVolumeID returns a VolumeAttachment's volume. pv is the
// PersistentVolume that it names, or nil for an inline volume.
func AttachmentVolumeID(attachment *storagev1.VolumeAttachment, pv *corev1.PersistentVolume) (volumes.VolumeID, error) {
	if attachment == nil {
		return "", noID("the VolumeAttachment is nil")
	}
	if name := volumeNameOf(attachment); name != "" {
		if pv == nil || pv.Name != name {
			return "", noID("PersistentVolume %s of VolumeAttachment %s is missing", name, attachment.Name)
		}
		return VolumeID(pv)
	}
	if inline := attachment.Spec.Source.InlineVolumeSpec; inline != nil {
		if id := sourceOf(&inline.PersistentVolumeSource).id; id != "" {
			return id, nil
		}
	}
	return "", noID("VolumeAttachment %s names no volume", attachment.Name)
}

func noID(format string, args ...any) error {
	return volumes.NewError(volumes.ErrInvalidID, fmt.Sprintf(format, args...), nil)
}

// volumeNameOf returns the PersistentVolume's name, or "" for an inline volume.
func volumeNameOf(attachment *storagev1.VolumeAttachment) string {
	if name := attachment.Spec.Source.PersistentVolumeName; name != nil {
		return *name
	}
	return ""
}

// isAttached reports whether the attachment is complete and meant to stay.
func isAttached(attachment *storagev1.VolumeAttachment) bool {
	return attachment.Status.Attached && attachment.DeletionTimestamp == nil
}

// source is a volume and the CSI driver that attaches it. The zero source is a
// volume of some other kind.
type source struct {
	driver string
	id     volumes.VolumeID
}

func sourceOf(s *corev1.PersistentVolumeSource) source {
	switch {
	case s.CSI != nil:
		return source{s.CSI.Driver, volumes.VolumeID(s.CSI.VolumeHandle)}
	case s.AWSElasticBlockStore != nil:
		return source{ebsDriver, volumes.VolumeID(s.AWSElasticBlockStore.VolumeID)}
	case s.AzureDisk != nil:
		return source{azureDriver, volumes.VolumeID(s.AzureDisk.DataDiskURI)}
	case s.GCEPersistentDisk != nil:
		return source{gceDriver, volumes.VolumeID(s.GCEPersistentDisk.PDName)}
	case s.VsphereVolume != nil:
		return source{vsphereDriver, volumes.VolumeID(s.VsphereVolume.VolumePath)}
	default:
		return source{}
	}
}

// inlineSourceOf is sourceOf for a disk that a pod names directly.
func inlineSourceOf(v *corev1.Volume) source {
	return sourceOf(&corev1.PersistentVolumeSource{
		AWSElasticBlockStore: v.AWSElasticBlockStore, AzureDisk: v.AzureDisk,
		GCEPersistentDisk: v.GCEPersistentDisk, VsphereVolume: v.VsphereVolume,
	})
}

// driverSet says which of a cluster's volumes are the cloud's disks.
type driverSet struct {
	// names are the CSI drivers. Empty means all.
	names []string
	// neverAttached is the provider's [volumes.CSI] NeverAttached, or nil.
	neverAttached func(volumes.VolumeID) bool
}

func driversFor(client *volumes.Client, chosen []string) driverSet {
	d := driverSet{names: slices.Clone(chosen), neverAttached: private.Info(client).CSI.NeverAttached}
	if len(chosen) == 0 {
		d.names = CSIDrivers(client.Provider())
	}
	return d
}

func (d driverSet) has(driver string) bool {
	return len(d.names) == 0 || slices.Contains(d.names, driver)
}

// owns reports whether the cloud can be asked about a volume. A driver may also serve
// volumes that it never attaches, such as file shares.
func (d driverSet) owns(s source) bool {
	neverAttached := d.neverAttached != nil && d.neverAttached(s.id)
	return s.id != "" && d.has(s.driver) && !neverAttached
}

// matchKey normalises letter case and the in-tree spellings. It is used to match
// Kubernetes objects with each other and with listed disks; only the client can
// say whether a node holds a volume.
func matchKey(id volumes.VolumeID) string {
	key := strings.ToLower(strings.TrimSpace(string(id)))
	if strings.HasPrefix(key, "aws://") || strings.HasPrefix(key, "projects/unspecified/") {
		return diskName(id)
	}
	return key
}

// matchKeysOf returns the match keys that may refer to a disk that the cloud
// listed: its whole ID, then its bare name.
func matchKeysOf(listed volumes.VolumeID) [2]string {
	return [2]string{matchKey(listed), diskName(listed)}
}
