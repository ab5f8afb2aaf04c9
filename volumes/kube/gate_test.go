package kube_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	dynamicfake "k8s.io/client-go/dynamic/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/kube"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func (r *rig) wantNodeHeld(after time.Duration, name string, want bool) {
	r.Helper()
	time.Sleep(after)
	synctest.Wait()
	if metav1.HasAnnotation(r.getNode(name).ObjectMeta, kube.AutoscalerGateAnnotation) != want {
		r.Fatalf("after %v, %s has the annotations %v", time.Since(r.start), name, r.getNode(name).Annotations)
	}
}

func (r *rig) scaleDown(name string) {
	r.updateNode(name, func(node *corev1.Node) {
		node.Spec.Taints = []corev1.Taint{{Key: "ToBeDeletedByClusterAutoscaler", Value: fmt.Sprint(time.Now().Unix())}}
	})
}

func TestAutoscalerGateHoldsUntilTheCloudShowsTheDisksOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, volumestest.New(nil), nil)
		db := r.addWorkload("db", r.node)
		r.run(kube.NewAutoscalerGate(r.drainer, r.cluster, nil))
		r.addNode("new")
		r.wantNodeHeld(0, "old", true)
		if r.wantNodeHeld(time.Minute, "new", true); r.cloud.Traffic().Calls > 0 {
			t.Error("the cloud was read with no scale-down")
		}

		r.scaleDown("old")
		for _, step := range []func(){db.deletePod, db.deleteAttachment, db.detachInCloud} {
			r.wantNodeHeld(30*time.Second, "old", true)
			step()
		}
		r.wantNodeHeld(2*time.Second, "old", false)
		r.wantEvent("old", "DeletionHeld", "db (")
		r.wantEvent("old", "DeletionAllowed")

		// The scale-down is abandoned.
		r.updateNode("old", func(node *corev1.Node) { node.Spec.Taints = nil })
		r.wantNodeHeld(0, "old", true)
	})
}

func TestAutoscalerGateHoldsAgainForAPodThatCameLate(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.run(kube.NewAutoscalerGate(r.drainer, r.cluster, nil))
		r.scaleDown("old")
		r.wantNodeHeld(0, "old", false)
		late := r.addWorkload("late", r.node)
		r.wantNodeHeld(0, "old", true)
		late.leave()
		r.wantNodeHeld(0, "old", false)
	})
}

func TestGateStaysShutWhileTheVMIsUnreadable(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		r.run(kube.NewAutoscalerGate(r.drainer, r.cluster, nil))
		r.cloud.SetFaults(failAll(volumestest.Deny))
		r.scaleDown("old")
		r.wantNodeHeld(10*time.Minute, "old", true)
		r.wantEvent("old", "VMUnreadable", "permission denied")

		r.addReadyNodes("live-", 1)
		r.addWorkload("db", r.node)
		r.setReady("old", corev1.ConditionTrue)
		must(r, r.cloud.DeleteNode("old"))
		r.cloud.SetFaults(nil)
		r.wantNodeHeld(time.Minute, "old", true)
		r.setReady("old", corev1.ConditionUnknown)
		r.wantNodeHeld(2*time.Second, "old", false) // With the VM gone, there is nothing left to protect.
	})
}

// destroying shows every disk as one that is deleted with its VM.
type destroying struct{ volumes.Driver }

func (d destroying) Describe(ctx context.Context, gate *volumes.Gate, queries []volumes.NodeQuery) ([]volumes.NodeView, error) {
	views, err := d.Driver.Describe(ctx, gate, queries)
	for _, view := range views {
		for i := range view.Disks {
			view.Disks[i].Attachment.DeleteWithNode = true
		}
	}
	return views, err
}

func destroyingDisks() wrappedCloud {
	cloud := volumestest.New(nil)
	return wrappedCloud{cloud, destroying{cloud.Driver()}}
}

func TestGateStaysShutForAVolumeThatWouldDieWithTheVM(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, destroyingDisks(), nil)
		r.addVolume("logs", r.node)
		r.add(ofDaemonSet(newPod("agent", "old", "logs")))
		r.run(kube.NewAutoscalerGate(r.drainer, r.cluster, &kube.ScaleDownGateOptions{Timeout: time.Minute}))
		r.scaleDown("old")
		r.wantNodeHeld(58*time.Second, "old", true)
		r.wantEvent("old", "DeletionBlocked", "would destroy")
		r.wantNodeHeld(2*time.Second, "old", false)
		r.wantEvent("old", "DeletionNotGated", "timeout")
	})
}

func TestAutoscalerGateRetriesAndCanBeRemoved(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		allow := r.refusePatches()
		stop := r.run(kube.NewAutoscalerGate(r.drainer, r.cluster, nil))
		r.wantEvent("old", "GateFailed", "forbidden")
		allow()
		r.wantNodeHeld(2*time.Second, "old", true)
		stop()
		r.wantNodeHeld(time.Minute, "old", true)

		allow = r.refusePatches()
		wantError(r.T, kube.RemoveAutoscalerGate(r.Context(), r.cluster), nil, "1 of 1", "old: forbidden")
		allow()
		must(r, kube.RemoveAutoscalerGate(r.Context(), r.cluster))
		r.wantNodeHeld(0, "old", false)
	})
}

// management is a management cluster that serves one version of Cluster API.
type management struct {
	*rig
	api                kube.ClusterAPI
	version            string
	machines, clusters dynamic.ResourceInterface
}

func newManagementClient(served string) *dynamicfake.FakeDynamicClient {
	kinds := map[schema.GroupVersionResource]string{}
	for _, version := range []string{"v1beta1", "v1beta2"} {
		kinds[schema.GroupVersionResource{Group: "cluster.x-k8s.io", Version: version, Resource: "machines"}] = "MachineList"
		kinds[schema.GroupVersionResource{Group: "cluster.x-k8s.io", Version: version, Resource: "clusters"}] = "ClusterList"
	}
	client := dynamicfake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), kinds)
	client.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return action.GetResource().Version != served, nil, apierrors.NewNotFound(action.GetResource().GroupResource(), "")
	})
	return client
}

func (r *rig) newManagement(version string) *management {
	client, group := newManagementClient(version), schema.GroupVersion{Group: "cluster.x-k8s.io", Version: version}
	return &management{
		rig: r, api: kube.ClusterAPI{Management: client, Namespace: "fleet", Name: "prod"}, version: group.String(),
		machines: client.Resource(group.WithResource("machines")).Namespace("fleet"),
		clusters: client.Resource(group.WithResource("clusters")).Namespace("fleet"),
	}
}

func (m *management) addMachine(name, cluster, node string, vm volumes.NodeID) {
	machine := &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": m.version, "kind": "Machine",
		"spec": map[string]any{"providerID": string(vm)}, "status": map[string]any{"nodeRef": map[string]any{"name": node}},
	}}
	machine.SetName(name)
	machine.SetLabels(map[string]string{"cluster.x-k8s.io/cluster-name": cluster})
	must(m, errorOf(m.machines.Create(m.Context(), machine, metav1.CreateOptions{})))
	synctest.Wait()
}

func (m *management) update(name string, change func(*unstructured.Unstructured)) {
	machine, err := m.machines.Get(m.Context(), name, metav1.GetOptions{})
	must(m, err)
	change(machine)
	must(m, errorOf(m.machines.Update(m.Context(), machine, metav1.UpdateOptions{})))
	synctest.Wait()
}

func markDeleted(object *unstructured.Unstructured) { object.SetDeletionTimestamp(new(metav1.Now())) }

func setAnnotation(key string, present bool) func(*unstructured.Unstructured) {
	return func(machine *unstructured.Unstructured) {
		annotations := machine.GetAnnotations()
		if delete(annotations, key); present {
			annotations[key] = ""
		}
		machine.SetAnnotations(annotations)
	}
}

func (m *management) wantHeld(after time.Duration, name string, want bool) {
	m.Helper()
	time.Sleep(after)
	synctest.Wait()
	machine, err := m.machines.Get(m.Context(), name, metav1.GetOptions{})
	must(m, err)
	if _, held := machine.GetAnnotations()[kube.MachineGateAnnotation]; held != want {
		m.Fatalf("after %v, %s has the annotations %v", time.Since(m.start), name, machine.GetAnnotations())
	}
}

func (r *rig) cordon(name string) {
	r.updateNode(name, func(node *corev1.Node) { node.Spec.Unschedulable = true })
}

// withMachineGate runs a gate over the Machine "m" of the Node "old".
func withMachineGate(t *testing.T, version string, opts *kube.ScaleDownGateOptions, test func(m *management, stop func())) {
	inMemory(t, nil, func(r *rig) {
		m := r.newManagement(version)
		m.addMachine("m", "prod", "old", "old")
		stop := r.run(kube.NewMachineGate(r.drainer, r.cluster, m.api, opts))
		m.wantHeld(time.Second, "m", true)
		test(m, stop)
	})
}

func TestMachineGateHoldsUntilTheCloudShowsTheDisksOff(t *testing.T) {
	for _, version := range []string{"v1beta1", "v1beta2"} {
		withMachineGate(t, version, nil, func(m *management, _ func()) {
			db := m.addWorkload("db", m.node)
			m.addMachine("theirs", "staging", "old", "elsewhere")
			m.update("m", markDeleted)
			m.cordon("old")
			for _, step := range []func(){db.deletePod, db.deleteAttachment, db.detachInCloud} {
				m.wantHeld(time.Hour, "m", true)
				step()
			}
			m.wantEvent("old", "DeletionHeld", "db (")
			m.reachHook("m")
			m.wantHeld(0, "m", false)
			m.wantHeld(0, "theirs", false)
			m.addWorkload("late", m.node)
			m.wantHeld(time.Minute, "m", false)
		})
	}
}

func TestMachineGateWaitsUntilClusterAPIHasReachedTheHook(t *testing.T) {
	for _, version := range []string{"v1beta1", "v1beta2"} {
		withMachineGate(t, version, nil, func(m *management, _ func()) {
			m.update("m", markDeleted)
			m.cordon("old")
			m.wantHeld(time.Minute, "m", true)
			m.reachHook("m")
			m.wantHeld(0, "m", false)
		})
	}
}

func TestMachineWithoutANode(t *testing.T) {
	withFragileMachine(t, func(m *management) {
		m.addWorkload("db", m.node)
		for _, node := range []string{"", "deleted", "old"} { // The last is another VM's now.
			name := "machine-" + node
			vm, disk := m.cloud.AddNode(name), m.cloud.AddVolume(name)
			must(m, m.cloud.Attach(vm, disk))
			m.addMachine(name, "prod", node, vm)
			m.update(name, markDeleted)
			m.reachHook(name)
			m.wantHeld(time.Minute, name, true)
			must(m, m.cloud.Detach(vm, disk))
			m.wantHeld(2*time.Second, name, false)
		}
		m.addMachine("unborn", "prod", "", "")
		m.wantHeld(0, "unborn", false)
		m.update("unborn", func(machine *unstructured.Unstructured) {
			machine.SetAnnotations(map[string]string{kube.MachineGateAnnotation: "attachkit"}) // As the last release did.
		})
		m.update("unborn", markDeleted)
		m.wantHeld(0, "unborn", false)
	})
}

func TestNoMachineIsLeftStuck(t *testing.T) {
	for name, escape := range map[string]func(m *management, stop func()){
		"timeout": func(*management, func()) { time.Sleep(time.Hour) },
		"the user's annotation": func(m *management, _ func()) {
			m.update("m", setAnnotation("machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach", true))
		},
		"the hook is removed by hand": func(m *management, _ func()) { m.update("m", setAnnotation(kube.MachineGateAnnotation, false)) },
		"the Cluster is deleted": func(m *management, _ func()) {
			cluster := &unstructured.Unstructured{Object: map[string]any{"apiVersion": m.version, "kind": "Cluster"}}
			cluster.SetName("prod")
			markDeleted(cluster)
			must(m, errorOf(m.clusters.Create(m.Context(), cluster, metav1.CreateOptions{})))
			m.wantHeld(0, "control-plane", false)
		},
		"uninstall": func(m *management, stop func()) {
			stop()
			m.wantHeld(0, "m", true)
			must(m, kube.RemoveMachineGate(m.Context(), m.api))
			m.wantHeld(0, "control-plane", false)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withMachineGate(t, "v1beta1", &kube.ScaleDownGateOptions{Timeout: time.Hour}, func(m *management, stop func()) {
				m.addMachine("control-plane", "prod", "other", "other")
				m.addWorkload("db", m.node)
				m.update("m", markDeleted)
				m.cordon("old")
				m.wantHeld(time.Minute, "m", true)
				escape(m, stop)
				m.wantHeld(time.Minute, "m", false)
			})
		})
	}
}

// reachHook leaves a deleted Machine as Cluster API's Machine controller does once it has stopped
// draining and waiting for volumes: see reconcileDelete, at its commit ae7ff047db. It stops at once
// for an unreachable Node, and never drains again.
func (m *management) reachHook(name string) {
	m.update(name, func(machine *unstructured.Unstructured) {
		now := time.Now().UTC().Format(time.RFC3339)
		condition := map[string]any{"type": "Deleting", "status": "True", "reason": "WaitingForPreTerminateHook"}
		if strings.HasSuffix(m.version, "v1beta1") {
			condition = map[string]any{"type": "PreTerminateDeleteHookSucceeded", "status": "False", "reason": "WaitingExternalHook"}
		}
		status := machine.Object["status"].(map[string]any)
		status["conditions"], status["deletion"] = []any{condition}, map[string]any{"nodeDrainStartTime": now, "waitForNodeVolumeDetachStartTime": now}
	})
}

// https://github.com/kubernetes-sigs/cluster-api/issues/11240
func TestMachineGateLetsGoOnceClusterAPIHasStoppedWaiting(t *testing.T) {
	stuckDetach := func(_ *management, db *workload) {
		db.deletePod()
		db.failDetach("timed out")
	}
	withTimeout := func(value any, path ...string) func(*management, *workload) {
		return func(m *management, db *workload) {
			stuckDetach(m, db)
			m.update("m", func(machine *unstructured.Unstructured) {
				must(m, unstructured.SetNestedField(machine.Object, value, path...))
			})
		}
	}
	for name, c := range map[string]struct {
		version string
		before  func(*management, *workload)
		held    time.Duration
	}{
		"a frozen VM":                {"v1beta2", func(m *management, _ *workload) { m.setReady("old", corev1.ConditionUnknown) }, 0},
		"a pod that the drain skips": {"v1beta1", func(*management, *workload) {}, 0},
		"a pod with a mistyped volume": {"v1beta2", func(m *management, _ *workload) {
			m.add(newPV("mistyped", testDriver, "not an ID"), newPod("stuck", "old", "mistyped"))
		}, 0},
		"a detach that is stuck": {"v1beta2", stuckDetach, 2 * time.Minute},
		"v1beta2's timeout":      {"v1beta2", withTimeout(int64(30), "spec", "deletion", "nodeVolumeDetachTimeoutSeconds"), 30 * time.Second},
		"v1beta1's timeout":      {"v1beta1", withTimeout("30s", "spec", "nodeVolumeDetachTimeout"), 30 * time.Second},
		"a detach that the cloud ends late": {"v1beta2", func(_ *management, db *workload) {
			db.deletePod()
			db.deleteAttachment()
			time.AfterFunc(10*time.Second, db.detachInCloud)
		}, 10 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			withMachineGate(t, c.version, nil, func(m *management, _ func()) {
				c.before(m, m.addWorkload("db", m.node))
				m.update("m", markDeleted)
				if m.reachHook("m"); c.held > 0 {
					m.wantHeld(c.held-time.Second, "m", true)
				}
				m.wantHeld(3*time.Second, "m", false)
				m.wantEvent("old", "DeletionAllowed")
			})
		})
	}
}

func TestMachineGateHoldsAndWarnsWhereADiskWouldDie(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newRig(t, destroyingDisks(), nil).newManagement("v1beta2")
		m.addMachine("m", "prod", "old", "old")
		db := m.addWorkload("db", m.node)
		gate, err := kube.NewMachineGate(m.drainer, m.cluster, m.api, nil)
		m.run(gate, err)
		m.wantHeld(time.Second, "m", true)
		m.update("m", markDeleted)
		m.reachHook("m")
		m.wantHeld(time.Hour, "m", true)
		m.wantEvent("old", "DeletionBlocked", "would destroy 1 volume: db")
		wantCurrent(t, gate.Current(), "old DeletionBlocked 1h0m0s")

		m.cloud.SetFaults(failAll(volumestest.Deny))
		db.leave()
		m.wantHeld(time.Minute, "m", true)
		wantCurrent(t, gate.Current(), "old VMUnreadable 1h1m0s")
		m.cloud.SetFaults(nil)
		m.wantHeld(15*time.Second, "m", false)
		wantCurrent(t, gate.Current())
	})
}

func TestHeldDeletionSaysWhatHoldsItNow(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		db := r.addWorkload("db", r.node)
		r.run(kube.NewAutoscalerGate(r.drainer, r.cluster, nil))
		r.scaleDown("old")
		db.deletePod()
		db.failDetach("the disk is busy")
		r.wantNodeHeld(30*time.Second, "old", true)
		r.wantEvent("old", "DeletionHeld", "used by pod", "the disk is busy")
	})
}

func TestClusterAPICheck(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		wantError(r.T, r.newManagement("v9").api.Check(r.Context()), nil, "Machines of fleet/prod")
		m := r.newManagement("v1beta1")
		for _, name := range []string{"staging", "prod"} {
			wantError(r.T, m.api.Check(r.Context()), nil, "no Cluster fleet/prod")
			cluster := &unstructured.Unstructured{Object: map[string]any{"apiVersion": m.version, "kind": "Cluster"}}
			cluster.SetName(name)
			must(r, errorOf(m.clusters.Create(r.Context(), cluster, metav1.CreateOptions{})))
		}
		must(r, m.api.Check(r.Context()))
	})
}

func TestControllersRefuseNonsense(t *testing.T) {
	inMemory(t, nil, func(r *rig) {
		none := r.newManagement("v9").api
		unnamed := kube.ClusterAPI{Management: none.Management, Namespace: "fleet", Name: "a,b"}
		for want, err := range map[string]error{
			"drainer is nil":         errorOf(kube.NewFailover(nil, r.cluster, nil)),
			"clientset is nil":       errorOf(kube.NewAutoscalerGate(r.drainer, nil, nil)),
			"MaxGonePercent is 101":  errorOf(kube.NewFailover(r.drainer, r.cluster, &kube.FailoverOptions{MaxGonePercent: 101})),
			"Interval is negative":   errorOf(kube.NewFailover(r.drainer, r.cluster, &kube.FailoverOptions{Interval: -1})),
			"Timeout is negative":    errorOf(kube.NewMachineGate(r.drainer, r.cluster, none, &kube.ScaleDownGateOptions{Timeout: -1})),
			"cluster's client is":    errorOf(kube.NewMachineGate(r.drainer, r.cluster, kube.ClusterAPI{}, nil)),
			`"fleet/a,b" is not`:     kube.RemoveMachineGate(r.Context(), unnamed),
			"Machines of fleet/prod": kube.RemoveMachineGate(r.Context(), none),
		} {
			wantError(r.T, err, nil, want)
		}
	})
}
