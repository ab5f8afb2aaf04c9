package kube_test

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/attachkit/attachkit/volumes/kube"
)

// addSilentForeigner adds the Node "foreign", of a second account, beside a live one of our own.
func (r *rig) addSilentForeigner() {
	r.setReady("old", corev1.ConditionTrue)
	r.add(withReady(newNode("foreign", "foreign"), corev1.ConditionUnknown))
}

func TestVMThatWasNeverShownKeepsItsOtherVolumes(t *testing.T) {
	ceph := newPV("db", "rbd.csi.ceph.com", "image")
	iscsi := newPV("db", "", "")
	iscsi.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{ISCSI: &corev1.ISCSIPersistentVolumeSource{}}
	for name, use := range map[string]func(*rig){
		"with a VolumeAttachment": func(r *rig) { r.add(ceph, newAttachment("foreign", ceph)) },
		"with only a pod":         func(r *rig) { r.add(iscsi, newPod("db", "foreign", "db")) },
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, &kube.DrainOptions{Drivers: []string{testDriver}}, func(r *rig) {
				r.addSilentForeigner()
				use(r)
				r.runFailover(nil)
				r.wantTaint(time.Minute, "foreign", false)
				r.wantEvent("foreign", "FailoverWithheld", "never has")

				// Once the credentials have shown the VM, their word counts.
				r.cloud.AddNode("foreign")
				r.wantTaint(10*time.Second, "foreign", false)
				must(r, r.cloud.DeleteNode("foreign"))
				r.wantTaint(10*time.Second, "foreign", true)
			})
		})
	}
}

func TestGateStaysShutForALocalVolumeOnAVMThatWasNeverShown(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.addSilentForeigner()
		r.add(pinned(newLocalPV("data"), corev1.LabelHostname, "foreign"))
		r.run(kube.NewAutoscalerGate(r.drainer, r.cluster, nil))
		r.scaleDown("foreign")
		r.wantNodeHeld(time.Minute, "foreign", true)
		r.wantEvent("foreign", "VMUnreadable", "never has")
		must(r, r.cluster.CoreV1().PersistentVolumes().Delete(r.Context(), "data", metav1.DeleteOptions{}))
		r.wantNodeHeld(5*time.Second, "foreign", false)
	})
}

// It has moved to another vCenter or resource group, or lost its role, and its kubelet pauses.
func TestVMThatLeftWithItsDisksDoesNotFailOver(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.addReadyNodes("live-", 1)
		r.setReady("old", corev1.ConditionTrue)
		db := r.addWorkload("db", r.node)
		r.runFailover(nil)
		time.Sleep(time.Minute)
		r.deleteVM("old")
		must(r, r.cloud.DeleteVolume(db.id))
		r.wantTaint(time.Minute, "old", false)
		r.wantEvent("old", "FailoverWithheld", "nor its disks")
		if finalizers := r.getNode("old").Finalizers; len(finalizers) > 0 {
			r.Error(finalizers)
		}
	})
}

// A VM that is restored or made again under the same host name takes over the Node, whose
// providerID cannot be changed.
func TestNodeWhoseDisksAreOnAnotherVMDoesNotFailOver(t *testing.T) {
	for name, end := range map[string]func(*rig) error{
		"stopped": func(r *rig) error { return r.cloud.StopNode("old") },
		"deleted": func(r *rig) error { return r.cloud.DeleteNode("old") },
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, nil, func(r *rig) {
				r.addReadyNodes("live-", 1)
				must(r, end(r))
				restored, pv := r.cloud.AddNode("restored"), newPV("db", testDriver, r.cloud.AddVolume("db"))
				must(r, r.cloud.Attach(restored, "db"))
				attachment := newAttachment("old", pv)
				attachment.Annotations = map[string]string{"csi.alpha.kubernetes.io/node-id": string(restored)}
				r.add(pv, attachment)
				r.setReady("old", corev1.ConditionUnknown)
				r.runFailover(nil)
				r.wantTaint(time.Minute, "old", false)
				r.wantEvent("old", "FailoverWithheld", "restored", "running")
				must(r, r.cloud.StopNode(restored))
				r.wantTaint(10*time.Second, "old", true)
			})
		})
	}
}
