package kubetest

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	corelisters "k8s.io/client-go/listers/core/v1"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/attachkit/attachkit/volumes/kube"
)

// The sidecar's settings. Its defaults of 10 workers and 15 s would cap a batch at 10.
const (
	attacherWorkers = 100
	attacherTimeout = 2 * time.Minute
	reconcileSync   = 20 * time.Second

	savedNodeID = "csi.alpha.kubernetes.io/node-id"
)

// attacher stands in for the external-attacher sidecar.
type attacher struct {
	*Cluster
	driver      string
	plugin      csi.ControllerServer
	queue       workqueue.TypedRateLimitingInterface[string]
	attachments storagelisters.VolumeAttachmentLister
	csiNodes    storagelisters.CSINodeLister
	volumes     corelisters.PersistentVolumeLister
	unlisted    sync.Map // names of the attachments to publish again
}

// RunAttacher serves the cluster's VolumeAttachments until the test ends, as
// external-attacher does. It adds a finalizer and saves the node ID before it
// publishes, unpublishes whatever has the finalizer, retries every error after
// 1 s to 5 minutes, ignores its own writes, and publishes again what ListVolumes
// leaves out.
func (c *Cluster) RunAttacher(driver string, plugin csi.ControllerServer) {
	ctx, factory := c.t.Context(), informers.NewSharedInformerFactory(c, 0)
	a := &attacher{
		Cluster: c, driver: driver, plugin: plugin,
		queue:       workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](time.Second, 5*time.Minute)),
		attachments: factory.Storage().V1().VolumeAttachments().Lister(),
		csiNodes:    factory.Storage().V1().CSINodes().Lister(),
		volumes:     factory.Core().V1().PersistentVolumes().Lister(),
	}
	_, err := factory.Storage().V1().VolumeAttachments().Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(object any) { a.queue.Add(object.(metav1.Object).GetName()) },
		UpdateFunc: func(oldObject, newObject any) {
			before, after := oldObject.(metav1.Object), newObject.(metav1.Object)
			if before.GetUID() != after.GetUID() || !before.GetDeletionTimestamp().Equal(after.GetDeletionTimestamp()) {
				a.queue.Add(after.GetName())
			}
		},
	})
	Must(c.t, err)
	factory.Start(ctx.Done())
	c.t.Cleanup(factory.Shutdown)
	context.AfterFunc(ctx, a.queue.ShutDown)
	for range attacherWorkers {
		c.background(func() { a.work(ctx) })
	}
	c.background(func() { wait.UntilWithContext(ctx, a.reconcile, reconcileSync) })
}

func (a *attacher) work(ctx context.Context) {
	for name, shutdown := a.queue.Get(); !shutdown; name, shutdown = a.queue.Get() {
		if err := a.sync(ctx, name); err == nil {
			a.queue.Forget(name)
		} else if ctx.Err() == nil {
			a.t.Logf("attacher: %v", err)
			a.queue.AddRateLimited(name)
		}
		a.queue.Done(name)
	}
}

func (a *attacher) sync(ctx context.Context, name string) error {
	attachment, err := a.StorageV1().VolumeAttachments().Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	pv, err := a.volumes.Get(*attachment.Spec.Source.PersistentVolumeName)
	if err != nil {
		return err
	}
	if attachment.DeletionTimestamp != nil {
		return a.detach(ctx, attachment, pv.Spec.CSI.VolumeHandle)
	}
	if _, unlisted := a.unlisted.LoadAndDelete(name); attachment.Status.Attached && !unlisted {
		return nil
	}
	return a.attach(ctx, attachment, pv.Spec.CSI.VolumeHandle)
}

func (a *attacher) attach(ctx context.Context, attachment *storagev1.VolumeAttachment, volume string) error {
	csiNode, err := a.csiNodes.Get(attachment.Spec.NodeName)
	if err != nil {
		return err
	}
	node, err := kube.CSINodeID(csiNode, a.driver)
	if err != nil {
		return err
	}
	claim := fmt.Sprintf(`{"metadata":{"finalizers":["external-attacher/test"],"annotations":{%q:%q}}}`, savedNodeID, node)
	if err := a.patch(ctx, attachment, claim); err != nil {
		return err
	}
	call, cancel := context.WithTimeout(ctx, attacherTimeout)
	defer cancel()
	_, err = a.plugin.ControllerPublishVolume(call, &csi.ControllerPublishVolumeRequest{
		NodeId: string(node), VolumeId: volume,
		VolumeCapability: &csi.VolumeCapability{
			AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		},
	})
	if err != nil {
		return a.fail(ctx, attachment, "attachError", err)
	}
	return a.patch(ctx, attachment, `{"status":{"attached":true,"attachError":null}}`, "status")
}

func (a *attacher) detach(ctx context.Context, attachment *storagev1.VolumeAttachment, volume string) error {
	call, cancel := context.WithTimeout(ctx, attacherTimeout)
	defer cancel()
	_, err := a.plugin.ControllerUnpublishVolume(call, &csi.ControllerUnpublishVolumeRequest{
		NodeId: attachment.Annotations[savedNodeID], VolumeId: volume,
	})
	if err != nil {
		return a.fail(ctx, attachment, "detachError", err)
	}
	return a.patch(ctx, attachment, `{"metadata":{"finalizers":null}}`)
}

// fail records err in a status field, and returns it.
func (a *attacher) fail(ctx context.Context, attachment *storagev1.VolumeAttachment, field string, err error) error {
	_ = a.patch(ctx, attachment, fmt.Sprintf(`{"status":{%q:{"message":%q}}}`, field, err), "status") // The retry follows either way.
	return err
}

func (a *attacher) patch(ctx context.Context, attachment *storagev1.VolumeAttachment, patch string, subresource ...string) error {
	_, err := a.StorageV1().VolumeAttachments().Patch(ctx, attachment.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	return err
}

// reconcile compares IDs as exact strings, and skips the round after an error.
func (a *attacher) reconcile(ctx context.Context) {
	attachments, _ := a.attachments.List(labels.Everything())
	published := map[string][]string{}
	for request := (&csi.ListVolumesRequest{}); ; {
		page, err := a.plugin.ListVolumes(ctx, request)
		if err != nil {
			return
		}
		for _, entry := range page.Entries {
			published[entry.Volume.VolumeId] = entry.GetStatus().GetPublishedNodeIds()
		}
		if request.StartingToken = page.NextToken; page.NextToken == "" {
			break
		}
	}
	for _, attachment := range attachments {
		pv, err := a.volumes.Get(*attachment.Spec.Source.PersistentVolumeName)
		if err == nil && attachment.Status.Attached && !slices.Contains(published[pv.Spec.CSI.VolumeHandle], attachment.Annotations[savedNodeID]) {
			a.unlisted.Store(attachment.Name, true)
			a.queue.Add(attachment.Name)
		}
	}
}
