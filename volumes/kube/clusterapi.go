package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// MachineGateAnnotation is the pre-terminate hook that keeps Cluster API from
	// deleting a Machine's VM.
	MachineGateAnnotation = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/attachkit"

	clusterAPIGroup  = "cluster.x-k8s.io"
	clusterNameLabel = "cluster.x-k8s.io/cluster-name"
	// skipDetachWait is how a user tells Cluster API not to wait for a Machine's volumes.
	skipDetachWait = "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach"

	machineResync = time.Hour
)

// clusterAPIVersions are tried in this order.
var clusterAPIVersions = []string{"v1beta2", "v1beta1"}

// ClusterAPI says where a cluster's Machines are.
type ClusterAPI struct {
	_ struct{}
	// Management is a client for the management cluster, which may be the cluster
	// itself. It needs to list, watch and patch Machines, and to list and watch
	// Clusters, in Namespace.
	Management dynamic.Interface
	// Namespace and Name are those of the Cluster object.
	Namespace, Name string
}

func (c ClusterAPI) validate() error {
	if c.Management == nil {
		return errors.New("kube: the management cluster's client is nil")
	}
	if len(validation.IsDNS1123Label(c.Namespace)) > 0 || c.Name == "" || len(validation.IsValidLabelValue(c.Name)) > 0 {
		return fmt.Errorf("kube: %q is not the namespace and name of a Cluster", c.Namespace+"/"+c.Name)
	}
	return nil
}

func (c ClusterAPI) selectMachines(opts *metav1.ListOptions) {
	opts.LabelSelector = labels.Set{clusterNameLabel: c.Name}.String()
}

func (c ClusterAPI) selectCluster(opts *metav1.ListOptions) {
	opts.FieldSelector = fields.OneTermEqualSelector("metadata.name", c.Name).String()
}

// listMachines lists the Cluster's Machines, in the first API version that is served.
func (c ClusterAPI) listMachines(ctx context.Context) (resource schema.GroupVersionResource, list *unstructured.UnstructuredList, err error) {
	var opts metav1.ListOptions
	c.selectMachines(&opts)
	for _, version := range clusterAPIVersions {
		resource = schema.GroupVersionResource{Group: clusterAPIGroup, Version: version, Resource: "machines"}
		if list, err = c.Management.Resource(resource).Namespace(c.Namespace).List(ctx, opts); !apierrors.IsNotFound(err) {
			break
		}
	}
	if err != nil {
		err = fmt.Errorf("kube: listing the Machines of %s/%s: %w", c.Namespace, c.Name, err)
	}
	return resource, list, err
}

// Check reports whether a gate could work now: the management cluster answers, and has the
// Cluster. It suits start-up and a readiness probe.
func (c ClusterAPI) Check(ctx context.Context) error {
	if err := c.validate(); err != nil {
		return err
	}
	resource, _, err := c.listMachines(ctx)
	if err != nil {
		return err
	}
	var opts metav1.ListOptions
	c.selectCluster(&opts)
	clusters, err := c.Management.Resource(resource.GroupVersion().WithResource("clusters")).Namespace(c.Namespace).List(ctx, opts)
	if err != nil {
		return fmt.Errorf("kube: reading Cluster %s/%s: %w", c.Namespace, c.Name, err)
	}
	if !slices.ContainsFunc(clusters.Items, func(cluster unstructured.Unstructured) bool { return cluster.GetName() == c.Name }) {
		return fmt.Errorf("kube: the management cluster has no Cluster %s/%s", c.Namespace, c.Name)
	}
	return nil
}

// NewMachineGate returns a [ScaleDownGate] for Cluster API. Each of the Cluster's Machines
// gets [MachineGateAnnotation] once it has a VM in scope. cluster is the one that has the
// Nodes. opts may be nil.
//
// The hook stays until Cluster API has reached it, since a pod can arrive at any time during a
// drain. Cluster API then evicts nothing more, and waits without a timeout. So the gate lets go
// if the VM's disks outlive it, after up to 2 minutes for a detach or an attach that is under
// way. If a disk would be destroyed, or the cloud cannot be read, it holds and warns. It lets
// go without a check if the Machine has Cluster API's exclude-wait-for-node-volume-detach
// annotation, or if the whole Cluster is being deleted, and never puts the hook back on a
// Machine that is being deleted.
//
// Call [RemoveMachineGate] when the gate is uninstalled.
func NewMachineGate(drainer *Drainer, cluster kubernetes.Interface, machines ClusterAPI, opts *ScaleDownGateOptions) (*ScaleDownGate, error) {
	g, err := newGate(drainer, cluster, opts)
	if err = errors.Join(err, machines.validate()); err != nil {
		return nil, err
	}
	h := &machineHook{ClusterAPI: machines, cluster: drainer.cluster, scope: drainer.scope, owner: gateOwner, log: drainer.client.Logger()}
	if selector := drainer.scope.selector; selector != nil && selector.String() != "" {
		h.owner += " " + selector.String()
	}
	g.hook, g.writes = h, &writeTurns{}
	return g, nil
}

// RemoveMachineGate takes [MachineGateAnnotation] off every Machine of the Cluster.
// Call it after the gate has stopped for good, or no Machine can be deleted.
func RemoveMachineGate(ctx context.Context, machines ClusterAPI) error {
	_, err := machines.unhook(ctx, func(*unstructured.Unstructured) bool { return false })
	return err
}

// SuspendMachineGate is [RemoveMachineGate] for a gate that may come back. A Machine that is
// being deleted keeps the hook, which may be all that protects its disks. The error names those.
func SuspendMachineGate(ctx context.Context, machines ClusterAPI) error {
	kept, err := machines.unhook(ctx, func(machine *unstructured.Unstructured) bool { return machine.GetDeletionTimestamp() != nil })
	if len(kept) > 0 {
		err = errors.Join(err, fmt.Errorf("kube: these Machines are being deleted, and keep the hook: %s", brief(strings.Join(kept, ", "))))
	}
	return err
}

// unhook takes the hook off all Machines but those that keep it, which it returns.
func (c ClusterAPI) unhook(ctx context.Context, keeps func(*unstructured.Unstructured) bool) (kept []string, err error) {
	if err := c.validate(); err != nil {
		return nil, err
	}
	resource, list, err := c.listMachines(ctx)
	if err != nil {
		return nil, err
	}
	var released []string
	for i := range list.Items {
		machine := &list.Items[i]
		switch _, held := machine.GetAnnotations()[MachineGateAnnotation]; {
		case !held:
		case keeps(machine):
			kept = append(kept, machine.GetName())
		default:
			released = append(released, machine.GetName())
		}
	}
	return kept, releaseAll(ctx, &machineHook{ClusterAPI: c, resource: resource}, released)
}

// machineHook is the hook for Cluster API. Its keys are Machine names.
type machineHook struct {
	ClusterAPI
	cluster *cluster
	scope   scope
	// owner is the annotation's value. It has the node selector, since nothing else says
	// which client's gate a Machine belongs to once its Node has been deleted.
	owner string
	log   *slog.Logger

	// The rest is set by watch.
	resource           schema.GroupVersionResource
	machines, clusters cache.Indexer
}

func (h *machineHook) watch(ctx context.Context, enqueue func(key string)) {
	for {
		bounded, cancel := context.WithTimeout(ctx, time.Minute)
		resource, _, err := h.listMachines(bounded)
		cancel()
		if h.resource = resource; err == nil {
			break
		}
		h.log.WarnContext(ctx, "no Machine is gated yet", "error", err)
		if backoff.Sleep(ctx, slowRecheck) != nil {
			return
		}
	}
	machines := dynamicinformer.NewFilteredDynamicInformer(h.Management, h.resource, h.Namespace, machineResync, cache.Indexers{
		byNode: func(object any) ([]string, error) {
			return []string{nodeRefOf(object.(*unstructured.Unstructured))}, nil
		},
	}, h.selectMachines).Informer()
	clusters := dynamicinformer.NewFilteredDynamicInformer(h.Management, h.resource.GroupVersion().WithResource("clusters"), h.Namespace, machineResync, nil, h.selectCluster).Informer()
	h.machines, h.clusters = machines.GetIndexer(), clusters.GetIndexer()

	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { machines.Run(ctx.Done()) })
	running.Go(func() { clusters.Run(ctx.Done()) })
	if awaitSync(ctx, machines.HasSynced) != nil {
		return
	}

	enqueueAll := func(objects ...any) {
		for _, machine := range objects {
			enqueue(machine.(*unstructured.Unstructured).GetName())
		}
	}
	onChange(machines, func(machine any) { enqueueAll(machine) })
	onChange(clusters, func(any) {
		if h.isClusterDeleting() {
			enqueueAll(h.machines.List()...)
		}
	})
	defer h.cluster.listen(func(node string) {
		found, _ := h.machines.ByIndex(byNode, node) // Fails only for an unknown index.
		enqueueAll(found...)
	}, topic{kind: nodeChanged}, topic{kind: nodeVolumesChanged})()
	<-ctx.Done()
}

func onChange(informer cache.SharedIndexInformer, changed func(object any)) {
	// It fails only for an informer that has stopped.
	_, _ = informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: changed, UpdateFunc: func(_, object any) { changed(object) }})
}

// cached returns nil if the store has no such object.
func (h *machineHook) cached(store cache.Indexer, name string) *unstructured.Unstructured {
	object, _, _ := store.GetByKey(h.Namespace + "/" + name)
	found, _ := object.(*unstructured.Unstructured)
	return found
}

func (h *machineHook) isClusterDeleting() bool {
	cluster := h.cached(h.clusters, h.Name)
	return cluster != nil && cluster.GetDeletionTimestamp() != nil
}

func (h *machineHook) lookup(name string) (gated, bool) {
	machine := h.cached(h.machines, name)
	if machine == nil || machine.GetLabels()[clusterNameLabel] != h.Name {
		return gated{}, false
	}
	annotations, deleted := machine.GetAnnotations(), machine.GetDeletionTimestamp()
	owner, held := annotations[MachineGateAnnotation]
	_, skip := annotations[skipDetachWait]
	node, registered := h.nodeOf(machine)
	object := gated{node: node, held: held}
	if deleted != nil {
		object.since, object.detachDeadline = deleted.Time, detachDeadlineOf(machine)
	}
	switch covered := h.covers(node, registered, owner); {
	case h.isClusterDeleting():
		object.phase, object.why = phaseExempt, "the whole Cluster is being deleted"
	case hasOptedOut(node):
		object.phase, object.why = phaseExempt, "the Node has "+OptOutKey
	case deleted == nil:
		// A hook that names no selector gets this gate's. One that names another keeps it, so
		// that gates whose selectors overlap do not take turns for ever.
		unclaimed := owner == gateOwner && h.owner != gateOwner
		object.phase, object.held = phaseStaying, held && !unclaimed
		return object, covered
	case !held:
		// Cluster API may already be past the hook, and adding it now could block the
		// deletion for ever.
		return gated{}, false
	case skip:
		object.phase, object.why = phaseExempt, "the Machine has the annotation "+skipDetachWait
	case node.Spec.ProviderID == "":
		object.phase, object.why = phaseExempt, "Machine "+name+" has no providerID"
	case isAtPreTerminateHook(machine):
		object.phase, object.outOfScope = phaseLastStep, !covered
	case !covered:
		return gated{}, false
	default:
		object.phase = phasePending
	}
	return object, true
}

// covers reports whether a Machine is in scope. One without a Node has no labels to go by.
func (h *machineHook) covers(node *corev1.Node, registered bool, owner string) bool {
	if registered || h.scope.selector == nil {
		return h.scope.covers(node)
	}
	return owner == h.owner && h.scope.checkProviderID(node) == nil
}

// detachDeadlineOf returns when the Machine's own timeout for volumes ends, or zero if it has none.
func detachDeadlineOf(machine *unstructured.Unstructured) time.Time {
	seconds, _, _ := unstructured.NestedInt64(machine.Object, "spec", "deletion", "nodeVolumeDetachTimeoutSeconds")
	inV1beta1, _, _ := unstructured.NestedString(machine.Object, "spec", "nodeVolumeDetachTimeout")
	timeout, err := time.ParseDuration(inV1beta1)
	if err != nil {
		timeout = time.Duration(seconds) * time.Second
	}
	text, _, _ := unstructured.NestedString(machine.Object, "status", "deletion", "waitForNodeVolumeDetachStartTime")
	began, err := time.Parse(time.RFC3339, text)
	if err != nil || timeout <= 0 {
		return time.Time{}
	}
	return began.Add(timeout)
}

// nodeOf returns the Machine's Node, or a stand-in for its VM if it has none.
func (h *machineHook) nodeOf(machine *unstructured.Unstructured) (node *corev1.Node, registered bool) {
	name := nodeRefOf(machine)
	providerID, _, _ := unstructured.NestedString(machine.Object, "spec", "providerID")
	if node = h.cluster.nodes.get(name); node != nil {
		if providerID == "" || strings.EqualFold(providerID, node.Spec.ProviderID) {
			return node, true
		}
		name = "" // Another VM has registered under the name, and the pods there are its own.
	}
	return standIn(name, volumes.NodeID(providerID)), false
}

func nodeRefOf(machine *unstructured.Unstructured) string {
	name, _, _ := unstructured.NestedString(machine.Object, "status", "nodeRef", "name")
	return name
}

// isAtPreTerminateHook reports whether Cluster API says that it waits for the hook,
// in the conditions of either version.
func isAtPreTerminateHook(machine *unstructured.Unstructured) bool {
	conditions, _, _ := unstructured.NestedSlice(machine.Object, "status", "conditions")
	for _, item := range conditions {
		c, _ := item.(map[string]any)
		waitsInV1beta1 := c["type"] == "PreTerminateDeleteHookSucceeded" && c["status"] == "False"
		if c["reason"] == "WaitingForPreTerminateHook" || waitsInV1beta1 {
			return true
		}
	}
	return false
}

func (h *machineHook) annotate(ctx context.Context, name string, held bool) error {
	_, err := h.Management.Resource(h.resource).Namespace(h.Namespace).
		Patch(ctx, name, types.MergePatchType, annotationPatch(MachineGateAnnotation, h.owner, held), metav1.PatchOptions{})
	return err
}
