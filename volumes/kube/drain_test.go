package kube_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/kube"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func (r *rig) wantUnsafe(words ...string) kube.DrainStatus {
	r.Helper()
	status := r.check()
	if status.SafeToDelete() {
		r.Errorf("safe to delete: %v", status)
	}
	wantWords(r.T, status.String(), words...)
	return status
}

func (r *rig) wantSafe() kube.DrainStatus {
	r.Helper()
	status := r.check()
	if !status.SafeToDelete() {
		r.Errorf("not safe to delete: %v", status)
	}
	return status
}

func TestCheckNeedsThePodTheAttachmentAndTheCloudToLetGo(t *testing.T) {
	steps := map[byte]func(*workload){
		'p': (*workload).deletePod, 'a': (*workload).deleteAttachment, 'c': (*workload).detachInCloud,
	}
	lastReason := map[byte]string{
		'p': "used by pod default/db", 'a': "detach not requested yet", 'c': "still attached, no VolumeAttachment",
	}
	for _, order := range []string{"pac", "pca", "apc", "acp", "cpa", "cap"} {
		t.Run(order, func(t *testing.T) {
			inMemory(t, nil, func(r *rig) {
				w := r.addWorkload("db", r.node)
				for i := range 2 {
					r.wantUnsafe("1 volume: db (")
					steps[order[i]](w)
				}
				r.wantUnsafe("1 volume: db (", lastReason[order[2]])
				steps[order[2]](w)
				r.wantSafe()
				if writes := r.cloud.Traffic().Writes; writes != 0 {
					r.Errorf("%d writes", writes)
				}
			})
		})
	}
}

func TestCheckIgnoresNodeStatus(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.node.Status.VolumesAttached = []corev1.AttachedVolume{{Name: "kubernetes.io/csi/disks.example.com^db"}}
		r.wantSafe()
	})
}

func TestSafeNeverRestsOnAnOldRead(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		w := r.addWorkload("db", r.node)
		w.detachInCloud()
		r.wantUnsafe("detached in the cloud")
		w.deletePod()
		w.deleteAttachment()
		must(r, r.cloud.Attach("old", r.cloud.AddVolume("late")))
		r.wantUnsafe("late (still attached")
	})
}

func TestVolumeThatLeftIsNotHeldBackByAnOldRead(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		first := r.addWorkload("first", r.node)
		r.addWorkload("second", r.node)
		r.wantUnsafe("2 volumes")
		first.leave()
		r.wantUnsafe("1 volume: second")
	})
}

func TestChecksOfBusyNodesShareReads(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		var nodes []*corev1.Node
		for i := range 50 {
			nodes = append(nodes, r.addNode(fmt.Sprint("node-", i)))
			r.addWorkload(fmt.Sprint("db-", i), nodes[i])
		}
		checkAll := func() {
			for _, node := range nodes {
				if status, err := r.drainer.Check(r.Context(), node); err != nil || len(status.Remaining) != 1 {
					r.Fatal(status, err)
				}
			}
		}
		checkAll()
		before := r.cloud.Traffic().Calls
		for range 60 {
			time.Sleep(time.Second)
			checkAll()
		}
		if calls := r.cloud.Traffic().Calls - before; calls > 6 {
			r.Errorf("3,000 checks in a minute made %d calls, want at most 6", calls)
		}
		for _, action := range r.cluster.Actions() {
			if verb := action.GetVerb(); verb != "list" && verb != "watch" || len(r.cluster.Actions()) != 8 {
				r.Fatalf("requests to the cluster: %v", r.cluster.Actions())
			}
		}
	})
}

func TestCheckIsNotSafeWhenItCannotTell(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.cloud.SetFaults(failAll(volumestest.Deny))
		status, err := r.drainer.Check(r.Context(), r.node)
		if backoff.ClassOf(err) != backoff.Blocked || status.Drained() || status.String() != "VM not read" {
			r.Errorf("empty node: %v, %v", status, err)
		}
		r.addWorkload("db", r.node)
		status, err = r.drainer.Check(r.Context(), r.node)
		wantError(r.T, err, nil, "permission denied")
		wantWords(r.T, status.String(), "VM not read", "db (used by pod default/db)")

		for _, node := range []*corev1.Node{nil, newNode("old", ""), newNode("old", "kind://a/b/c")} {
			status, err = r.drainer.Check(r.Context(), node)
			if wantError(r.T, err, []error{volumes.ErrInvalidID}); status.Drained() {
				r.Errorf("%v is drained", node)
			}
		}
	})
}

func TestGoneVMIsDrainedOnceItsAttachmentsAre(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.addReadyNodes("live-", 1)
		w := r.addVolume("db", r.node)
		must(r, r.cloud.DeleteNode("old"))
		r.wantUnsafe("VM gone")
		w.deleteAttachment()
		r.wantSafe()
	})
}

func TestDaemonSetVolumesAreLeftOut(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		w := r.addWorkload("logs", r.node)
		r.add(ofDaemonSet(newPod("agent", "old", "logs")))
		r.wantUnsafe("used by pod default/logs")
		w.deletePod()
		ignored := r.wantSafe().Ignored
		if len(ignored) != 1 || ignored[0].Cloud.State != volumes.Attached || ignored[0].PersistentVolume != "logs" {
			r.Errorf("ignored %+v", ignored)
		}
	})
}

func pinned(pv *corev1.PersistentVolume, key, value string) *corev1.PersistentVolume {
	pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{value}}},
	}}}}
	return pv
}

func newLocalPV(name string) *corev1.PersistentVolume {
	pv := newPV(name, "", "")
	pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: "/mnt/nvme0"}}
	return pv
}

func TestLocalVolumeIsAtRiskForAsLongAsItIsClaimed(t *testing.T) {
	local := func() *corev1.PersistentVolume { return newLocalPV("data") }
	optedOut, released := pinned(local(), corev1.LabelHostname, "host"), pinned(local(), corev1.LabelHostname, "host")
	optedOut.Annotations, released.Status.Phase = map[string]string{kube.OptOutKey: "true"}, corev1.VolumeReleased
	for name, c := range map[string]struct {
		pv            *corev1.PersistentVolume
		inUse, atRisk bool
	}{
		"in use":             {local(), true, true},
		"its pod is evicted": {pinned(local(), corev1.LabelHostname, "host"), false, true},
		"a local CSI driver": {pinned(newPV("data", "topolvm.io", "lv"), "topology.topolvm.io/node", "old"), false, true},
		"by its own label":   {pinned(local(), "disk-id", "7"), false, true},
		"by a shared label":  {pinned(local(), corev1.LabelTopologyZone, "zone-a"), false, false},
		"another node's":     {pinned(local(), corev1.LabelHostname, "other"), false, false},
		"a zone's":           {pinned(newPV("data", "nfs.csi.k8s.io", "share"), corev1.LabelTopologyZone, "zone-a"), true, false},
		"released":           {released, false, false},
		"opted out":          {optedOut, true, false},
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, &kube.DrainOptions{Drivers: []string{testDriver}}, func(r *rig) {
				r.node.Labels = map[string]string{corev1.LabelHostname: "host", "topology.topolvm.io/node": "old", corev1.LabelTopologyZone: "zone-a", "disk-id": "7"}
				neighbour := newNode("neighbour", "neighbour")
				neighbour.Labels = map[string]string{corev1.LabelTopologyZone: "zone-a"}
				if r.add(neighbour, c.pv); c.inUse {
					r.add(newPod("db", "old", "data"))
				}
				if !c.atRisk {
					r.wantSafe()
				} else if status := r.wantUnsafe("would destroy 1 volume: data (stored on the VM)"); !status.Drained() {
					r.Error("a volume that needs no detach is waited for")
				}
			})
		})
	}
}

func TestPodThatArrivesDuringTheReadCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, volumestest.New(&volumestest.Options{RoundTrip: time.Second}), nil)
		r.add(newPV("late", testDriver, r.cloud.AddVolume("late")))
		time.AfterFunc(500*time.Millisecond, func() { _ = r.cluster.Tracker().Add(newPod("late", "old", "late")) })
		r.wantUnsafe("used by pod default/late")
	})
}

func TestPodVolumesOfEveryKindAreMatched(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		ephemeral := newPod("job", "old")
		ephemeral.Spec.Volumes = []corev1.Volume{{Name: "tmp", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}}}
		r.add(ephemeral, newPV("job-tmp", testDriver, r.cloud.AddVolume("tmp")))

		finished := newPod("finished", "old", "results")
		finished.Status.Phase = corev1.PodSucceeded
		r.add(finished, newPV("results", testDriver, r.cloud.AddVolume("results")))

		released := newPV("released", testDriver, r.cloud.AddVolume("released"))
		released.Status.Phase = corev1.VolumeReleased
		r.add(released, newPod("new-owner", "old", "released"))

		nfs := newPV("nfs", "", "")
		nfs.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{NFS: &corev1.NFSVolumeSource{}}
		r.add(nfs, newPod("reader", "old", "nfs"))

		inline := ofDaemonSet(newPod("inline", "old"))
		inline.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{
			AWSElasticBlockStore: &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://us-east-1a/vol-1"},
		}}}
		r.add(inline, &storagev1.VolumeAttachment{
			ObjectMeta: metav1.ObjectMeta{Name: "migrated"},
			Spec: storagev1.VolumeAttachmentSpec{NodeName: "old", Attacher: "ebs.csi.aws.com", Source: storagev1.VolumeAttachmentSource{
				InlineVolumeSpec: &newPV("", "ebs.csi.aws.com", "vol-1").Spec,
			}},
		})

		status := r.wantUnsafe("1 volume: job-tmp (detached in the cloud, used by pod default/job)")
		if len(status.Ignored) != 1 || status.Ignored[0].VolumeAttachment != "migrated" {
			r.Errorf("ignored %+v", status.Ignored)
		}
	})
}

func TestAnotherDriversVolumeIsWaitedForButNotAskedAbout(t *testing.T) {
	inMemory(t, &kube.DrainOptions{Drivers: []string{testDriver}}, func(r *rig) {
		w := &workload{rig: r, name: "ceph", on: r.node, pv: newPV("ceph", "rbd.csi.ceph.com", "pool/image")}
		r.add(w.pv, newAttachment("old", w.pv))
		r.wantUnsafe("ceph (detach not requested yet)")
		w.deleteAttachment()
		r.wantSafe()
	})
}

func TestAttachmentWithoutItsPersistentVolumeStillCounts(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.add(newAttachment("old", newPV("lost", testDriver, "lost")))
		r.wantUnsafe("lost (")
	})
}

func TestIgnoreTakesAnySpellingAndOnlyWholeIDs(t *testing.T) {
	opts := &kube.DrainOptions{
		Ignore:   []volumes.VolumeID{" DISK-1 ", "elsewhere"},
		IgnoreIf: func(node *corev1.Node, v kube.Volume) bool { return string(v.ID) == node.Name+"-scratch" },
	}
	inMemory(t, opts, func(r *rig) {
		r.addWorkload("disk-1", r.node)
		must(r, r.cloud.Attach("old", r.cloud.AddVolume("old-scratch")))
		w := r.addVolume("disk-10", r.node)
		r.wantUnsafe("1 volume: disk-10 (")
		w.deleteAttachment()
		w.detachInCloud()
		if ignored := r.wantSafe().Ignored; len(ignored) != 2 {
			r.Errorf("ignored %+v", ignored)
		}
	})
}

func TestMistypedIgnoreListIsAnError(t *testing.T) {
	inMemory(t, &kube.DrainOptions{Ignore: []volumes.VolumeID{"no such thing"}}, func(r *rig) {
		_, err := r.drainer.Check(r.Context(), r.node)
		wantError(r.T, err, []error{volumes.ErrInvalidID}, "ignore list", "no such thing")
		_, err = r.drainer.Wait(r.Context(), r.node, nil)
		wantError(r.T, err, []error{volumes.ErrInvalidID}, "ignore list")
	})
}

func TestStatusStaysShort(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		for i := range 50 {
			r.addVolume(fmt.Sprint("db-", i), r.node).failDetach(strings.Repeat("very long ", 1000))
		}
		if text := r.wantUnsafe("50 volumes", "and 47 more").String(); len(text) > 1500 {
			r.Errorf("%d bytes", len(text))
		}
	})
}

func TestUnstartedInformersAreAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cloud := volumestest.New(nil)
		node := newNode("old", cloud.AddNode("old"))
		factory := informers.NewSharedInformerFactory(fake.NewSimpleClientset(), 0)
		drainer, err := kube.NewDrainer(newClient(t, cloud.Driver()), kube.FromFactory(factory), nil)
		must(t, err)

		_, err = drainer.Check(t.Context(), node)
		wantError(t, err, nil, "were they started?")
		_, err = drainer.Wait(t.Context(), node, &kube.WaitOptions{DetachTimeout: time.Minute})
		wantError(t, err, []error{kube.ErrNotDetached}, "were they started?")
		pending, err := drainer.CheckReattached(t.Context(), node, []string{"db"})
		if wantError(t, err, nil, "were they started?"); len(pending) != 1 {
			t.Errorf("pending %v", pending)
		}
	})
}

func TestNonsenseArguments(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		factory := informers.NewSharedInformerFactory(r.cluster, 0)
		source, lister := kube.FromFactory(factory), factory.Core().V1().Nodes().Lister()
		for want, err := range map[string]error{
			"client is nil":              errorOf(kube.NewDrainer(nil, source, nil)),
			"informers are nil":          errorOf(kube.NewDrainer(r.client, nil, nil)),
			"factory is nil":             errorOf(kube.NewDrainer(r.client, kube.FromFactory(nil), nil)),
			"MaxAge is negative":         errorOf(kube.NewDrainer(r.client, source, &kube.DrainOptions{MaxAge: -1})),
			"Settle is negative":         errorOf(r.drainer.Wait(r.Context(), r.node, &kube.WaitOptions{Settle: -1})),
			"Node is nil":                errorOf(r.drainer.CheckReattached(r.Context(), nil, nil)),
			"lister is nil":              errorOf(kube.NewInstances(r.client, nil, nil)),
			"GracePeriod is negative":    errorOf(kube.NewInstances(r.client, lister, &kube.InstancesOptions{GracePeriod: -1})),
			"kube: the client is nil":    errorOf(kube.Audit(r.Context(), nil, kube.Snapshot{}, nil)),
			"kube: the clientset is nil": errorOf(kube.ReadSnapshot(r.Context(), nil)),
		} {
			wantError(r.T, err, nil, want)
		}
	})
}

func errorOf[T any](_ T, err error) error { return err }
