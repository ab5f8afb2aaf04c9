package kube_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/kube"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func (r *rig) wantFinalizer(after time.Duration, want bool) {
	r.Helper()
	time.Sleep(after)
	synctest.Wait()
	finalizers := r.getNode("old").Finalizers
	if slices.Contains(finalizers, "attachkit.github.io/failover") != want || !slices.Contains(finalizers, "example.com/other") {
		r.Fatalf("after %v, the finalizers are %v", time.Since(r.start), finalizers)
	}
}

func TestFinalizerKeepsADeletedVMsNodeOnlyWhileItServes(t *testing.T) {
	for name, c := range map[string]struct {
		end   func(*workload)
		takes time.Duration
	}{
		"the volume leaves":    {func(w *workload) { w.deletePod(); w.deleteAttachment() }, 0},
		"the detach is stuck":  {func(*workload) {}, 2 * time.Minute},
		"the VM is made again": {func(w *workload) { w.cloud.AddNode("old") }, 6 * time.Second},
		"the Node opts out": {func(w *workload) {
			w.updateNode("old", func(node *corev1.Node) { node.Annotations[kube.OptOutKey] = "true" })
		}, 0},
		"an uninstall": {func(w *workload) { must(w, kube.RemoveFailover(w.Context(), w.cluster)) }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, nil, func(r *rig) {
				r.addReadyNodes("live-", 1)
				r.updateNode("old", func(node *corev1.Node) {
					withReady(node, corev1.ConditionTrue).Finalizers = []string{"example.com/other"}
				})
				db := r.addWorkload("db", r.node)
				r.addVolume("logs", r.node)
				agent := newPod("agent", "old", "logs")
				agent.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
				r.add(agent)
				r.runFailover(nil)
				r.wantFinalizer(time.Minute, false)

				// A cloud-controller-manager deletes the Node before the second read.
				r.deleteVM("old")
				r.wantFinalizer(500*time.Millisecond, true)
				r.wantTaint(0, "old", false)
				r.updateNode("old", func(node *corev1.Node) { node.DeletionTimestamp = new(metav1.Now()) })
				r.wantTaint(2500*time.Millisecond, "old", true)
				r.wantFinalizer(0, true)

				c.end(db)
				r.wantFinalizer(c.takes, false)
			})
		})
	}
}

func TestFinalizerGoesIfTheSecondReadDisagrees(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.updateNode("old", func(node *corev1.Node) {
			withReady(node, corev1.ConditionTrue).Finalizers = []string{"example.com/other"}
		})
		r.addWorkload("db", r.node)
		r.runFailover(nil)
		r.deleteVM("old")
		r.wantFinalizer(time.Second, true)
		r.cloud.AddNode("old")
		r.wantFinalizer(2*time.Second, false)
		r.wantTaint(time.Minute, "old", false)
	})
}

func (w *workload) wantAttachment(after time.Duration, want bool) {
	w.Helper()
	time.Sleep(after)
	synctest.Wait()
	_, err := w.cluster.StorageV1().VolumeAttachments().Get(w.Context(), w.name+"-on-old", metav1.GetOptions{})
	if (err == nil) != want {
		w.Fatalf("after %v, reading the VolumeAttachment gives %v", time.Since(w.start), err)
	}
}

// withOrphan adds a live Node, and a workload whose VolumeAttachment has its node ID saved.
func withOrphan(t *testing.T, cloud func() volumestest.Simulator, test func(db *workload)) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, cloud(), nil)
		r.addReadyNodes("live-", 1)
		db := r.addWorkload("db", r.node)
		attachment := newAttachment("old", db.pv)
		attachment.Annotations = map[string]string{"csi.alpha.kubernetes.io/node-id": "old"}
		must(t, errorOf(r.cluster.StorageV1().VolumeAttachments().Update(t.Context(), attachment, metav1.UpdateOptions{})))
		test(db)
	})
}

func memoryCloud() volumestest.Simulator { return volumestest.New(nil) }

func (r *rig) deleteNode(name string) {
	must(r, r.cluster.CoreV1().Nodes().Delete(r.Context(), name, metav1.DeleteOptions{}))
	synctest.Wait()
}

// https://github.com/kubernetes/kubernetes/issues/77324
func TestAttachmentOfADeletedNodeIsDeletedOnceItsPodHasGone(t *testing.T) {
	for _, seen := range []bool{true, false} {
		withOrphan(t, memoryCloud, func(db *workload) {
			must(db, db.cloud.DeleteNode("old"))
			if db.deleteNode("old"); !seen {
				db.drainer = db.newDrainer(nil)
			}
			db.runFailover(nil)
			db.wantAttachment(time.Minute, true)
			db.deletePod()
			db.wantAttachment(3*time.Second, false)
			db.wantEvent("old", "AttachmentDeleted", "db-on-old")
		})
	}
}

// A new VM's attach reuses the object, and the informers may show neither that nor its Node and pod.
func TestAttachmentIsDeletedOnlyAsItWasChecked(t *testing.T) {
	withOrphan(t, memoryCloud, func(db *workload) {
		attachments := db.cluster.StorageV1().VolumeAttachments()
		attachment, err := attachments.Get(db.Context(), "db-on-old", metav1.GetOptions{})
		must(db, err)
		attachment.ResourceVersion = "7"
		must(db, errorOf(attachments.Update(db.Context(), attachment, metav1.UpdateOptions{})))
		db.cluster.PrependReactor("delete", "volumeattachments", func(action clienttesting.Action) (bool, runtime.Object, error) {
			version := action.(clienttesting.DeleteAction).GetDeleteOptions().Preconditions.ResourceVersion
			return version != nil && *version == "7", nil, apierrors.NewConflict(action.GetResource().GroupResource(), "db-on-old", nil)
		})
		must(db, db.cloud.DeleteNode("old"))
		db.deleteNode("old")
		db.deletePod()
		db.runFailover(nil)
		db.wantAttachment(time.Minute, true)
	})
}

// lingering shows a gone VM's disks as still on it, as EC2 can.
type lingering struct{ volumes.Driver }

func (d lingering) Describe(ctx context.Context, gate *volumes.Gate, queries []volumes.NodeQuery) ([]volumes.NodeView, error) {
	views, err := d.Driver.Describe(ctx, gate, queries)
	for i := range views {
		if views[i].State == volumes.NodeGone {
			views[i].Disks = []volumes.Disk{{Key: "db", State: volumes.Detaching}}
		}
	}
	return views, err
}

func TestAttachmentIsDeletedOnlyOnTheCloudsWord(t *testing.T) {
	deleteVM := func(db *workload) { must(db, db.cloud.DeleteNode("old")) }
	for name, c := range map[string]struct {
		before func(*workload)
		opts   kube.FailoverOptions
	}{
		"the VM runs":       {before: (*workload).detachInCloud},
		"the VM is stopped": {before: func(db *workload) { must(db, db.cloud.StopNode("old")) }},
		"the cloud is unreadable": {before: func(db *workload) {
			deleteVM(db)
			db.cloud.SetFaults(failAll(volumestest.Deny))
		}},
		"the VM and its disk are another account's": {before: func(db *workload) {
			deleteVM(db)
			must(db, db.cloud.DeleteVolume(db.id))
		}},
		"the Node had opted out": {before: func(db *workload) {
			deleteVM(db)
			db.updateNode("old", func(node *corev1.Node) { node.Labels = map[string]string{kube.OptOutKey: "true"} })
		}},
		"the disk lingers": {before: deleteVM},
		"a dry run":        {deleteVM, kube.FailoverOptions{DryRun: true}},
		"paused":           {deleteVM, kube.FailoverOptions{Paused: func() bool { return true }}},
	} {
		t.Run(name, func(t *testing.T) {
			cloud := memoryCloud
			if name == "the disk lingers" {
				cloud = func() volumestest.Simulator {
					cloud := volumestest.New(nil)
					return wrappedCloud{cloud, lingering{cloud.Driver()}}
				}
			}
			withOrphan(t, cloud, func(db *workload) {
				c.before(db)
				db.deleteNode("old")
				db.deletePod()
				db.runFailover(&c.opts)
				db.wantAttachment(5*time.Minute, true)
			})
		})
	}
}
