package kube_test

import (
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/attachkit/attachkit/volumes/kube"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// withFragileMachine runs a gate over the Machine "m" of the Node "old", whose disks die with it.
func withFragileMachine(t *testing.T, test func(*management)) {
	synctest.Test(t, func(t *testing.T) {
		m := newRig(t, destroyingDisks(), &kube.DrainOptions{Drivers: []string{testDriver}}).newManagement("v1beta2")
		m.addMachine("m", "prod", "old", "old")
		m.run(kube.NewMachineGate(m.drainer, m.cluster, m.api, nil))
		m.wantHeld(time.Second, "m", true)
		test(m)
	})
}

// Such a pod tolerates the cordon, and Cluster API skips it or runs out of time.
func TestMachineGateHoldsForAPodThatCameDuringTheDrain(t *testing.T) {
	withFragileMachine(t, func(m *management) {
		m.update("m", markDeleted)
		m.cordon("old")
		time.Sleep(time.Minute)
		late := m.addWorkload("late", m.node)
		m.reachHook("m")
		m.wantHeld(time.Hour, "m", true)
		late.leave()
		m.wantHeld(0, "m", false)
	})
}

// requestAttach adds a VolumeAttachment that the CSI driver has yet to act on.
func (r *rig) requestAttach(name string) {
	pv := newPV(name, testDriver, r.cloud.AddVolume(name))
	attachment := newAttachment("old", pv)
	attachment.Status.Attached = false
	r.add(pv, attachment)
}

func TestDaemonSetVolumeThatIsAboutToBeAttachedIsAtRisk(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.requestAttach("logs")
		r.add(ofDaemonSet(newPod("agent", "old", "logs")))
		r.wantUnsafe("1 volume: logs")
		must(r, r.cloud.Attach("old", "logs"))
		r.wantSafe()
	})
}

func TestMachineGateWaitsToSeeHowAnAttachEnds(t *testing.T) {
	for _, lands := range []bool{true, false} {
		withFragileMachine(t, func(m *management) {
			m.requestAttach("db")
			m.update("m", markDeleted)
			m.reachHook("m")
			if m.wantHeld(time.Minute, "m", true); lands {
				must(m, m.cloud.Attach("old", "db"))
			}
			m.wantHeld(2*time.Minute, "m", lands)
		})
	}
}

func TestAutoscalerGateHoldsAgainWhileTheVMIsUnreadable(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.run(kube.NewAutoscalerGate(r.drainer, r.cluster, nil))
		r.scaleDown("old")
		r.wantNodeHeld(0, "old", false)
		r.cloud.SetFaults(failAll(volumestest.Deny))
		r.addWorkload("late", r.node)
		r.wantNodeHeld(time.Second, "old", true)
	})
}

func TestAutoscalerGateStaysOpenWhileTheVMIsDeleted(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.setReady("old", corev1.ConditionTrue)
		r.run(kube.NewAutoscalerGate(r.drainer, r.cluster, nil))
		r.scaleDown("old")
		must(r, r.cloud.DeleteNode("old"))
		r.wantNodeHeld(30*time.Second, "old", false)
	})
}

func TestMachineGateHoldsForALocalVolumeAfterItsNodeIsDeleted(t *testing.T) {
	for name, c := range map[string]struct {
		pv     *corev1.PersistentVolume
		labels map[string]string
	}{
		"the labels were seen":       {pinned(newLocalPV("data"), corev1.LabelHostname, "host"), map[string]string{corev1.LabelHostname: "host"}},
		"the labels were never seen": {pinned(newPV("data", "topolvm.io", "lv"), "topology.topolvm.io/node", "old"), nil},
	} {
		t.Run(name, func(t *testing.T) {
			withFragileMachine(t, func(m *management) {
				m.updateNode("old", func(node *corev1.Node) { node.Labels = c.labels })
				m.add(c.pv)
				m.deleteNode("old")
				m.update("m", markDeleted)
				m.reachHook("m")
				m.wantHeld(time.Minute, "m", true)
				m.wantEvent("old", "DeletionBlocked", "data (stored on the VM)")
			})
		})
	}
}
