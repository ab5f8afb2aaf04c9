package vsphere_test

import (
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/providers/vsphere"
	"github.com/attachkit/attachkit/volumes"
)

// failNext gives a fault to the next call of op.
func (r rig) failNext(op string, fault types.BaseMethodFault) {
	var done atomic.Bool
	r.sim.SetCallFaults(func(called string) types.BaseMethodFault {
		if called == op && !done.Swap(true) {
			return fault
		}
		return nil
	})
}

func TestOneRefusalTeachesNothingAndTwoAreForgotten(t *testing.T) {
	for name, test := range map[string]struct {
		op    string
		fault types.BaseMethodFault
		span  time.Duration
		// try does the work that the refusal is of, and reports whether the driver did without.
		try func(r rig, node volumes.NodeID) bool
	}{
		"a collector": {"CreatePropertyCollector", &types.NotSupported{}, time.Minute, func(r rig, node volumes.NodeID) bool {
			return r.traffic(func() { r.verify(node) }).ByOp["WaitForUpdatesEx"] == 0
		}},
		"several specs": {"CnsAttachVolume", &types.InvalidArgument{}, time.Hour, func(r rig, node volumes.NodeID) bool {
			ids := r.volumes(time.Now().String(), 2)
			return r.traffic(func() { wantState(r, r.attach(node, ids...), volumes.Attached, ids...) }).Writes > 1
		}},
		"the failover flag": {"RetrievePropertiesEx", &types.InvalidProperty{}, time.Minute, func(r rig, node volumes.NodeID) bool {
			check(r, r.sim.StopNode(node))
			check(r, r.sim.SetFailingOver(node, true))
			return r.verify(node).State != volumes.NodeChanging
		}},
	} {
		for refusals := 1; refusals <= 2; refusals++ {
			simulate(t, vspheresim.Options{CNS: true, APIVersion: "9.1.0.0"}, nil, func(r rig) {
				node := r.sim.AddNode("n")
				if lookupWouldBeRefused := test.op == "RetrievePropertiesEx"; lookupWouldBeRefused {
					r.verify(node)
				}
				for range refusals {
					r.failNext(test.op, test.fault)
					test.try(r, node)
				}
				if didWithout := test.try(r, node); didWithout != (refusals == 2) {
					r.Errorf("after %d refusals of %s, the driver does without: %v", refusals, name, didWithout)
				}
				if time.Sleep(test.span); test.try(r, node) {
					r.Errorf("%v after %d refusals, the driver still does without %s", test.span, refusals, name)
				}
			})
		}
	}
}

func TestTasksAreNotPolledAfterOneRefusedView(t *testing.T) {
	simulate(t, vspheresim.Options{CNS: true, OperationTime: 20 * time.Second}, nil, func(r rig) {
		node, v := r.sim.AddNode("n"), r.sim.AddVolume("v")
		r.failNext("CreateListView", &types.NotSupported{})
		if took := testrig.Timed(func() { wantState(r, r.attach(node, v), volumes.Attached, v) }); took > 20*time.Second+roundTrip {
			r.Errorf("the attach took %v", took)
		}
	})
}

func TestOneRefusedLoginIsSoonTriedAgain(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		node, v := r.sim.AddNode("n"), r.sim.AddVolume("v")
		for range 2 {
			r.sim.DropSessions()
			r.failNext("Login", &types.InvalidLogin{})
			wantFailure(r, r.verify(node, v).Volumes[v], volumes.ErrCredentials, backoff.Blocked)
			time.Sleep(15 * time.Second)
			wantState(r, r.verify(node, v), volumes.Detached, v)
		}
	})
}

// wrongVersionOnce answers the first request for CNS's version with one that it does not speak.
type wrongVersionOnce struct {
	http.RoundTripper
	done atomic.Bool
}

func (w *wrongVersionOnce) RoundTrip(request *http.Request) (*http.Response, error) {
	if !strings.Contains(request.URL.Path, "vsanServiceVersions") || w.done.Swap(true) {
		return w.RoundTripper.RoundTrip(request)
	}
	const body = "<namespaces><namespace><version>1.0</version></namespace></namespaces>"
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader(body)), Request: request}, nil
}

func TestOneWrongCNSVersionIsNotKept(t *testing.T) {
	simulate(t, vspheresim.Options{CNS: true}, nil, func(r rig) {
		r.Client = newClient(r, must(vsphere.New([]vsphere.VCenter{connect("https://vcenter.test", &wrongVersionOnce{RoundTripper: r.sim})}, nil)))
		node, v := r.sim.AddNode("n"), r.sim.AddVolume("v")
		r.attach(node, v)
		wantState(r, r.attach(node, v), volumes.Attached, v)
		r.wantOp("ServiceVersions", 1)
	})
}
