package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/attachkit/attachkit/volumes/kube"
)

// serveMachines serves the hooked Machines "staying" and "deleted", and records which are patched.
func serveMachines(t *testing.T) (kubeconfig string, patched func() []string) {
	var mu sync.Mutex
	var names []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Method == http.MethodPatch {
			mu.Lock()
			defer mu.Unlock()
			names = append(names, path.Base(request.URL.Path))
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineList", "items": [
			{"metadata": {"name": "staying", "annotations": {%[1]q: "attachkit"}}},
			{"metadata": {"name": "deleted", "annotations": {%[1]q: "attachkit"}, "deletionTimestamp": "2000-01-01T00:00:00Z"}}]}`,
			kube.MachineGateAnnotation)
	}))
	t.Cleanup(server.Close)
	kubeconfig = writeFile(t, filepath.Join(t.TempDir(), "kubeconfig"), fmt.Sprintf(
		`{clusters: [{name: c, cluster: {server: %q}}], contexts: [{name: c, context: {cluster: c}}], current-context: c}`, server.URL))
	return kubeconfig, func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(names)
	}
}

func TestOnlyACertainUninstallReleasesAMachineThatIsBeingDeleted(t *testing.T) {
	deployments := appsv1.Resource("deployments")
	staying, both := []string{"staying"}, []string{"staying", "deleted"}
	for name, c := range map[string]struct {
		deployment appsv1.Deployment
		err        error
		released   []string
	}{
		"an expired token": {err: apierrors.NewUnauthorized(""), released: staying},
		"a missing role":   {err: apierrors.NewForbidden(deployments, operatorName, nil), released: staying},
		"scaled to zero":   {deployment: appsv1.Deployment{Spec: appsv1.DeploymentSpec{Replicas: new(int32)}}, released: staying},
		"an outage":        {err: apierrors.NewServiceUnavailable("")},
		"deleted":          {err: apierrors.NewNotFound(deployments, operatorName), released: both},
		"being deleted":    {deployment: appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{DeletionTimestamp: new(metav1.Now())}}, released: both},
		"the flag is gone": {released: both},
	} {
		t.Run(name, func(t *testing.T) {
			kubeconfig, patched := serveMachines(t)
			api := fake.NewClientset()
			api.PrependReactor("get", "deployments", func(clienttesting.Action) (bool, runtime.Object, error) { return true, &c.deployment, c.err })
			parse(t, "--deployment=kube-system/"+operatorName, "--cluster-api-cluster=default/c", "--cluster-api-kubeconfig="+kubeconfig).cleanUp(t.Context(), api)
			if !slices.Equal(patched(), c.released) {
				t.Errorf("%q were released, want %q", patched(), c.released)
			}
		})
	}
}
