package main

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/kube"
)

func connect(kubeconfig string) (kubernetes.Interface, error) {
	load := rest.InClusterConfig
	if kubeconfig != "" {
		load = func() (*rest.Config, error) { return clientcmd.BuildConfigFromFlags("", kubeconfig) }
	}
	config, err := load()
	if err != nil {
		return nil, err
	}
	return kubernetes.NewForConfig(config)
}

// watchAttachments returns a csicontroller.Options Known that works until ctx
// ends. It names each node by the ID that the sidecar saved on the attachment and
// will compare, which need not be the Node's providerID.
func watchAttachments(ctx context.Context, cluster kubernetes.Interface, driver string) func(context.Context) ([]volumes.Query, error) {
	factory := informers.NewSharedInformerFactory(cluster, 0)
	attachments, pvs := factory.Storage().V1().VolumeAttachments(), factory.Core().V1().PersistentVolumes()
	attachmentsSynced, pvsSynced := attachments.Informer().HasSynced, pvs.Informer().HasSynced
	factory.Start(ctx.Done())

	return func(context.Context) ([]volumes.Query, error) {
		if !attachmentsSynced() || !pvsSynced() {
			return nil, errors.New("the cluster's VolumeAttachments and PersistentVolumes have not been read yet")
		}
		all, err := attachments.Lister().List(labels.Everything())
		var known []volumes.Query
		for _, attachment := range all {
			var pv *corev1.PersistentVolume
			if name := attachment.Spec.Source.PersistentVolumeName; name != nil {
				pv, _ = pvs.Lister().Get(*name) // A missing one is volumeErr.
			}
			node, nodeErr := kube.AttachmentNodeID(attachment)
			volume, volumeErr := kube.AttachmentVolumeID(attachment, pv)
			// The sidecar cannot compare an attachment that lacks an ID either.
			if attachment.Spec.Attacher == driver && nodeErr == nil && volumeErr == nil {
				known = append(known, volumes.Query{Node: node, Volumes: []volumes.VolumeID{volume}})
			}
		}
		return known, err
	}
}
