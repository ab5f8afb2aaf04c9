package main

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"

	"github.com/attachkit/attachkit/volumes/kube"
)

// cleanUpTimeout fits the manifests' grace period.
const cleanUpTimeout = time.Minute

// marks chooses the controllers whose marks on Nodes and Machines are to be removed.
type marks struct {
	machineGate, failover, drains, autoscalerGate bool
	// mayComeBack leaves the hook on a Machine that is being deleted, since it cannot be put back.
	mayComeBack bool
}

// remove goes on past a failure. It begins with the marks that would do most harm if left.
func (c *config) remove(ctx context.Context, api kubernetes.Interface, m marks) error {
	var errs []error
	if m.machineGate {
		unhook := kube.RemoveMachineGate
		if m.mayComeBack {
			unhook = kube.SuspendMachineGate
		}
		machines, err := c.connectToMachines()
		if err == nil {
			err = unhook(ctx, machines)
		}
		errs = append(errs, err)
	}
	if m.failover {
		errs = append(errs, kube.RemoveFailover(ctx, api))
	}
	if m.drains {
		errs = append(errs, withdrawAll(ctx, api))
	}
	if m.autoscalerGate {
		errs = append(errs, kube.RemoveAutoscalerGate(ctx, api))
	}
	return errors.Join(errs...)
}

// withdrawAll removes every SafeToDelete condition, since nothing will keep it true.
func withdrawAll(ctx context.Context, api kubernetes.Interface) error {
	var errs []error
	nodes := pager.New(func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
		return api.CoreV1().Nodes().List(ctx, opts)
	})
	err := nodes.EachListItem(ctx, metav1.ListOptions{}, func(node runtime.Object) error {
		errs = append(errs, withdraw(ctx, api, node.(*corev1.Node)))
		return nil
	})
	return errors.Join(append(errs, err)...)
}

// cleanUp runs after the controllers have stopped. It removes the marks of those
// that no other replica will run, and leaves the rest in place.
func (c *config) cleanUp(ctx context.Context, api kubernetes.Interface) {
	if c.deployment.Name == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	d, err := api.AppsV1().Deployments(c.deployment.Namespace).Get(ctx, c.deployment.Name, metav1.GetOptions{})
	// The service account and its roles may have been deleted along with the Deployment. Or a
	// token has only expired, and this is a restart.
	refused := apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err)
	if err == nil || refused || apierrors.IsNotFound(err) {
		ending := err != nil || !wantsPods(d)
		scaledToZero := err == nil && ending && d.DeletionTimestamp == nil
		dropped := func(flag string) bool { return ending || !hasFlag(d, flag) }
		failoverDropped := dropped(failoverFlag) || hasFlag(d, dryRunFlag)
		err = c.remove(ctx, api, marks{
			machineGate:    c.hasMachines() && dropped(clusterAPIFlag),
			failover:       c.failoverWrites() && failoverDropped,
			drains:         ending,
			autoscalerGate: c.autoscaler && dropped(autoscalerFlag),
			mayComeBack:    refused || scaledToZero,
		})
	}
	if err != nil {
		slog.WarnContext(ctx, "some Nodes or Machines are still marked; if the operator is not coming back, run it once with --uninstall", "error", err)
	}
}

func wantsPods(d *appsv1.Deployment) bool {
	scaledToZero := d.Spec.Replicas != nil && *d.Spec.Replicas == 0
	return d.DeletionTimestamp == nil && !scaledToZero
}

// hasFlag reports whether a Deployment's pods have a flag, and do not set it to false.
func hasFlag(d *appsv1.Deployment, flag string) (on bool) {
	for _, container := range d.Spec.Template.Spec.Containers {
		// A shell's command line is one argument.
		for word := range strings.FieldsSeq(strings.Join(slices.Concat(container.Command, container.Args), " ")) {
			if name, value, _ := strings.Cut(strings.TrimLeft(word, `-"'`), "="); strings.TrimRight(name, `"'`) == flag {
				isTrue, err := strconv.ParseBool(value)
				on = isTrue || err != nil
			}
		}
	}
	return on
}
