package kube_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/kube"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

const testDriver = "disks.example.com"

func newNode(name string, id volumes.NodeID) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.NodeSpec{ProviderID: string(id)}}
}

// newPV returns a PersistentVolume bound to the claim of the same name.
func newPV(name, driver string, id volumes.VolumeID) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PersistentVolumeSpec{
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: string(id)},
			},
			ClaimRef: &corev1.ObjectReference{Namespace: "default", Name: name},
		},
		Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeBound},
	}
}

func newAttachment(node string, pv *corev1.PersistentVolume) *storagev1.VolumeAttachment {
	a := &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: pv.Name + "-on-" + node},
		Spec: storagev1.VolumeAttachmentSpec{
			NodeName: node, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &pv.Name},
		},
		Status: storagev1.VolumeAttachmentStatus{Attached: true},
	}
	if pv.Spec.CSI != nil {
		a.Spec.Attacher = pv.Spec.CSI.Driver
	}
	return a
}

func newPod(name, node string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name}, Spec: corev1.PodSpec{NodeName: node}}
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim, VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}})
	}
	return pod
}

func ofDaemonSet(pod *corev1.Pod) *corev1.Pod {
	pod.OwnerReferences = []metav1.OwnerReference{{Kind: "DaemonSet", Name: "agent", Controller: new(true)}}
	return pod
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newClient(t testing.TB, driver volumes.Driver) *volumes.Client {
	t.Helper()
	client, err := volumes.New(driver, &volumes.Options{ReadOnly: true})
	must(t, err)
	t.Cleanup(func() { must(t, client.Shutdown(context.Background())) })
	return client
}

func failAll(kind volumestest.FaultKind) func(volumestest.Request) volumestest.Fault {
	return func(volumestest.Request) volumestest.Fault { return volumestest.Fault{Kind: kind} }
}

// wantError checks that err matches each of kinds and says each of words.
func wantError(t *testing.T, err error, kinds []error, words ...string) {
	t.Helper()
	if err == nil {
		t.Fatal("no error")
	}
	for _, kind := range kinds {
		if !errors.Is(err, kind) {
			t.Errorf("error %q does not match %q", err, kind)
		}
	}
	wantWords(t, err.Error(), words...)
}

func wantWords(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q does not say %q", text, word)
		}
	}
}

// rig is a fake cluster with real informers, and a cloud, in virtual time. The
// test plays the controllers and the CSI driver.
type rig struct {
	*testing.T
	cloud   volumestest.Simulator
	client  *volumes.Client
	cluster *fake.Clientset
	drainer *kube.Drainer
	driver  string
	node    *corev1.Node
	start   time.Time
}

func inMemory(t *testing.T, opts *kube.DrainOptions, test func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(newRig(t, volumestest.New(nil), opts)) })
}

func newRig(t *testing.T, cloud volumestest.Simulator, opts *kube.DrainOptions) *rig {
	t.Cleanup(cloud.Close)
	driver, err := cloud.NewDriver()
	must(t, err)
	r := &rig{T: t, cloud: cloud, client: newClient(t, driver), cluster: fake.NewSimpleClientset(), driver: testDriver}
	if names := kube.CSIDrivers(r.client.Provider()); names != nil {
		r.driver = names[0]
	}
	r.drainer = r.newDrainer(opts)
	r.node, r.start = r.addNode("old"), time.Now()
	return r
}

func (r *rig) newDrainer(opts *kube.DrainOptions) *kube.Drainer {
	// With no resync period, informers wait on a global channel, which stops virtual time.
	factory := informers.NewSharedInformerFactory(r.cluster, 24*time.Hour)
	drainer, err := kube.NewDrainer(r.client, kube.FromFactory(factory), opts)
	must(r, err)
	factory.Start(r.Context().Done())
	r.Cleanup(factory.Shutdown)
	time.Sleep(time.Second) // Informers notice that they have synced by polling.
	return drainer
}

func (r *rig) add(objects ...runtime.Object) {
	for _, object := range objects {
		must(r, r.cluster.Tracker().Add(object))
		synctest.Wait()
	}
}

func (r *rig) addNode(name string) *corev1.Node {
	node := newNode(name, r.cloud.AddNode(name))
	r.add(node)
	return node
}

// workload is a pod and its one attached volume, all of one name.
type workload struct {
	*rig
	name string
	on   *corev1.Node
	id   volumes.VolumeID
	pv   *corev1.PersistentVolume
}

func (r *rig) addVolume(name string, on *corev1.Node) *workload {
	w := &workload{rig: r, name: name, on: on, id: r.cloud.AddVolume(name)}
	w.pv = newPV(name, r.driver, w.id)
	r.add(w.pv)
	w.attachTo(on)
	return w
}

func (r *rig) addWorkload(name string, on *corev1.Node) *workload {
	w := r.addVolume(name, on)
	r.add(newPod(name, on.Name, name))
	return w
}

func (w *workload) attachTo(node *corev1.Node) {
	must(w, w.cloud.Attach(volumes.NodeID(node.Spec.ProviderID), w.id))
	w.add(newAttachment(node.Name, w.pv))
}

func (w *workload) deletePod() {
	must(w, w.cluster.CoreV1().Pods("default").Delete(w.Context(), w.name, metav1.DeleteOptions{}))
	synctest.Wait()
}

func (w *workload) deleteAttachment() {
	must(w, w.cluster.StorageV1().VolumeAttachments().Delete(w.Context(), w.name+"-on-"+w.on.Name, metav1.DeleteOptions{}))
	synctest.Wait()
}

func (w *workload) failDetach(message string) {
	a := newAttachment(w.on.Name, w.pv)
	a.DeletionTimestamp, a.Status.DetachError = new(metav1.Now()), &storagev1.VolumeError{Message: message}
	_, err := w.cluster.StorageV1().VolumeAttachments().Update(w.Context(), a, metav1.UpdateOptions{})
	must(w, err)
	synctest.Wait()
}

func (w *workload) detachInCloud() {
	must(w, w.cloud.Detach(volumes.NodeID(w.on.Spec.ProviderID), w.id))
}

// leave takes the workload off its node in the usual order.
func (w *workload) leave() {
	w.deletePod()
	w.detachInCloud()
	w.deleteAttachment()
}

// at sleeps until so long after the rig was made.
func (r *rig) at(elapsed time.Duration) { time.Sleep(time.Until(r.start.Add(elapsed))) }

func (r *rig) check() kube.DrainStatus {
	r.Helper()
	status, err := r.drainer.Check(r.Context(), r.node)
	must(r, err)
	return status
}

type waitResult struct {
	status kube.DrainStatus
	err    error
	ended  time.Duration
}

// wait starts a Wait, and returns the function that joins it.
func (r *rig) wait(ctx context.Context, node *corev1.Node, opts *kube.WaitOptions) func() waitResult {
	done := make(chan waitResult, 1)
	go func() {
		status, err := r.drainer.Wait(ctx, node, opts)
		done <- waitResult{status, err, time.Since(r.start)}
	}()
	synctest.Wait()
	return func() waitResult {
		select {
		case result := <-done:
			return result
		case <-time.After(time.Hour):
			r.Fatal("the wait never ended")
			return waitResult{}
		}
	}
}

func (r *rig) wantEnd(result waitResult, earliest, slack time.Duration) {
	r.Helper()
	if result.ended < earliest || result.ended > earliest+slack {
		r.Errorf("the wait ended after %v with %v, want %v to %v", result.ended, result.err, earliest, earliest+slack)
	}
}
