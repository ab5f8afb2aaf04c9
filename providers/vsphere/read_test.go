package vsphere_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/providers/vsphere"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

var bulkReads = &vsphere.Options{DisableIncremental: true}

func bothWays(t *testing.T, opts vspheresim.Options, test func(rig)) {
	t.Run("Incremental", func(t *testing.T) { simulate(t, opts, nil, test) })
	t.Run("Bulk", func(t *testing.T) { simulate(t, opts, bulkReads, test) })
}

// faultCall gives a fault to the nth next call of op.
func (r rig) faultCall(op string, nth int64, kind volumestest.FaultKind) {
	var calls atomic.Int64
	r.sim.SetFaults(func(request volumestest.Request) volumestest.Fault {
		if request.Op == op && calls.Add(1) == nth {
			return volumestest.Fault{Kind: kind}
		}
		return volumestest.Fault{}
	})
}

func (r rig) wantNothingLeft() {
	r.Helper()
	r.Must(r.Client.Shutdown(r.Context()))
	if left := r.sim.SessionObjects(); left != 0 {
		r.Errorf("%d objects are left on the server", left)
	}
}

func TestVMStates(t *testing.T) {
	for state, class := range map[types.VirtualMachineConnectionState]backoff.Class{
		"disconnected": backoff.Transient, "inaccessible": backoff.Transient, "invalid": backoff.Blocked, "orphaned": backoff.Blocked,
	} {
		t.Run(string(state), func(t *testing.T) {
			bothWays(t, vspheresim.Options{}, func(r rig) {
				queries, spare := r.Populate(3, 1), r.sim.AddVolume("spare")
				node, v := queries[0].Node, queries[0].Volumes[0]
				wantAllAttached(r, r.Client, queries)
				r.Must(r.sim.SetConnection(node, state))

				for _, client := range []*volumes.Client{r.Client, r.restarted()} {
					report := must(client.Verify(r.Context(), queries))
					wantFailure(r, report.Volume(node, v), nil, class)
					wantState(r, report.Nodes[queries[1].Node], volumes.Attached, queries[1].Volumes...)
					if err := must(client.List(r.Context(), nil)).Nodes[node].Err; err == nil || !strings.Contains(err.Error(), string(state)) {
						r.Errorf("listed with error %v", err)
					}
				}
				wantFailure(r, r.detach(node, v).Volumes[v], nil, class)
				wantFailure(r, r.attach(node, spare).Volumes[spare], nil, class)
				r.wantOp("ReconfigVM_Task", 0)

				r.Must(r.sim.SetConnection(node, "connected"))
				wantAllAttached(r, r.Client, queries)
			})
		})
	}
}

func TestSuspendedVM(t *testing.T) {
	for _, opts := range []vspheresim.Options{{}, {CNS: true}, {ReconfigureSuspended: true}} {
		simulate(t, opts, nil, func(r rig) {
			query := r.Populate(1, 1)[0]
			node, v := query.Node, query.Volumes[0]
			r.Must(r.sim.SetPower(node, types.VirtualMachinePowerStateSuspended))
			got := r.verify(node, v)
			if wantState(r, got, volumes.Attached, v); got.State != volumes.NodeChanging {
				r.Errorf("the node is %v", got.State)
			}
			if got = r.detach(node, v); opts.ReconfigureSuspended {
				wantState(r, got, volumes.Detached, v)
			} else {
				wantFailure(r, got.Volumes[v], nil, backoff.Conflict)
			}
		})
	}
}

func TestVMWithNoReadableUUIDIsNotGone(t *testing.T) {
	for name, test := range map[string]struct {
		hide  func(*vspheresim.Sim, volumes.NodeID, bool) error
		class backoff.Class
	}{
		"Denied": {(*vspheresim.Sim).SetDenied, backoff.Blocked},
		"Inaccessible": {func(sim *vspheresim.Sim, node volumes.NodeID, hide bool) error {
			return sim.SetConnection(node, map[bool]types.VirtualMachineConnectionState{true: "inaccessible", false: "connected"}[hide])
		}, backoff.Transient},
	} {
		t.Run(name, func(t *testing.T) {
			bothWays(t, vspheresim.Options{HideIdentity: true}, func(r rig) {
				queries := r.Populate(4, 1)
				node, v := queries[0].Node, queries[0].Volumes[0]
				wantAllAttached(r, r.Client, queries)
				r.Must(test.hide(r.sim, node, true))
				for _, client := range []*volumes.Client{r.Client, r.restarted()} {
					report := must(client.Verify(r.Context(), queries))
					wantFailure(r, report.Volume(node, v), nil, test.class)
					wantState(r, report.Nodes[queries[1].Node], volumes.Attached, queries[1].Volumes...)
				}
				if report, err := r.restarted().List(r.Context(), nil); err == nil || len(report.Nodes) != 3 {
					r.Errorf("listed %d nodes with error %v", len(report.Nodes), err)
				}
				r.Must(test.hide(r.sim, node, false))
				wantAllAttached(r, r.Client, queries)
				wantCalls(r, r.traffic(func() { wantAllAttached(r, r.Client, queries) }), 1)
			})
		})
	}
}

func TestBulkReadIsOneCallAndKeepsNothingOnTheServer(t *testing.T) {
	simulate(t, vspheresim.Options{}, bulkReads, func(r rig) {
		queries := r.Populate(30, 2)
		wantAllAttached(r, r.Client, queries)
		wantCalls(r, r.traffic(func() { wantAllAttached(r, r.Client, queries) }), 1)
		if left := r.sim.SessionObjects(); left != 0 {
			r.Errorf("%d objects on the server", left)
		}
	})
}

func TestFailedPageFailsOnlyTheNodesNotYetRead(t *testing.T) {
	simulate(t, vspheresim.Options{PageSize: 2}, bulkReads, func(r rig) {
		queries := r.Populate(5, 1)
		wantAllAttached(r, r.Client, queries)
		r.faultCall("ContinueRetrievePropertiesEx", 1, volumestest.Deny)
		report := must(r.Client.Verify(r.Context(), queries))
		for i, query := range queries {
			if i < 2 {
				wantState(r, report.Nodes[query.Node], volumes.Attached, query.Volumes...)
			} else {
				wantFailure(r, report.Volume(query.Node, query.Volumes[0]), nil, backoff.Blocked)
			}
		}
		r.wantNothingLeft()
	})
}

func TestManyDeletedVMsCostOneScan(t *testing.T) {
	for _, faults := range []bool{false, true} {
		bothWays(t, vspheresim.Options{FaultOnMissing: faults}, func(r rig) {
			queries := r.Populate(24, 1)
			wantAllAttached(r, r.Client, queries)
			for _, query := range queries[:20] {
				r.Must(r.sim.DeleteNode(query.Node))
			}
			verifyAll := func() {
				report := must(r.Client.Verify(r.Context(), queries))
				for i, query := range queries {
					if got := report.Nodes[query.Node]; got.Err != nil || (got.State == volumes.NodeGone) != (i < 20) {
						r.Errorf("node %d is %v with error %v", i, got.State, got.Err)
					}
				}
			}
			verifyAll()
			verifyAll()
			wantCalls(r, r.traffic(verifyAll), 4)
		})
	}
}

func TestCollectorRecovers(t *testing.T) {
	const wait = "WaitForUpdatesEx"
	for name, upset := range map[string]func(rig){
		"Nothing":            func(rig) {},
		"LostVersion":        func(r rig) { r.sim.ForgetVersions() },
		"LostReply":          func(r rig) { r.faultCall(wait, 1, volumestest.LoseReply) },
		"LostTruncatedReply": func(r rig) { r.faultCall(wait, 2, volumestest.LoseReply) },
		"ThrottledMidway":    func(r rig) { r.faultCall(wait, 2, volumestest.Throttle) },
		"EndedSession":       func(r rig) { r.sim.DropSessions() },
		"IdleSession":        func(rig) { time.Sleep(time.Hour) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, vspheresim.Options{PageSize: 2, NoReplay: true}, nil, func(r rig) {
				queries := r.Populate(5, 1)
				wantAllAttached(r, r.Client, queries)
				for _, query := range queries {
					r.Must(r.sim.Detach(query.Node, query.Volumes[0]))
				}
				upset(r)
				allDetached := func() {
					report := must(r.Client.Verify(r.Context(), queries))
					for _, query := range queries {
						wantState(r, report.Nodes[query.Node], volumes.Detached, query.Volumes...)
					}
				}
				allDetached()
				if cost := r.traffic(allDetached); cost.Calls != 1 || cost.ByOp[wait] != 1 {
					r.Errorf("an idle verify took %v", cost.ByOp)
				}
				r.wantNothingLeft()
			})
		})
	}
}

func TestRefusedCollectorFallsBackToBulkReads(t *testing.T) {
	for _, op := range []string{"CreatePropertyCollector", "CreateFilter", "WaitForUpdatesEx"} {
		simulate(t, vspheresim.Options{}, nil, func(r rig) {
			queries := r.Populate(3, 1)
			r.failCalls(map[string]types.BaseMethodFault{op: &types.NotSupported{}})
			wantAllAttached(r, r.Client, queries)
			wantAllAttached(r, r.Client, queries) // One refusal may be a fluke.
			wantCalls(r, r.traffic(func() { wantAllAttached(r, r.Client, queries) }), 1)

			r.failCalls(nil)
			time.Sleep(2 * time.Minute)
			if cost := r.traffic(func() { wantAllAttached(r, r.Client, queries) }); cost.ByOp["WaitForUpdatesEx"] != 1 {
				r.Errorf("after %s was allowed again: %v", op, cost.ByOp)
			}
			r.wantNothingLeft()
		})
	}
}

func TestNewNodeDoesNotResendTheOthers(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		queries := r.Populate(20, 2)
		first := r.traffic(func() { wantAllAttached(r, r.Client, queries[1:]) })
		cost := r.traffic(func() { wantAllAttached(r, r.Client, queries) })
		if wantCalls(r, cost, 4); cost.ResponseBytes > first.ResponseBytes/10 {
			r.Errorf("one more node took %d bytes, and the first 19 took %d", cost.ResponseBytes, first.ResponseBytes)
		}
		wantCalls(r, r.traffic(func() { wantAllAttached(r, r.Client, queries[:3]) }), 1)
	})
}

func TestNodeChurnLeavesBoundedState(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		driver := must(r.sim.Driver(nil))
		r.Client = newClient(r, driver)
		steady := r.Populate(2, 1)
		for i := range 3 * 24 * 2 {
			node := r.sim.AddNode(fmt.Sprint("churn-", i))
			wantAllAttached(r, r.Client, append(steady[:2:2], volumes.Query{Node: node}))
			r.Must(r.sim.DeleteNode(node))
			time.Sleep(29 * time.Minute)
		}
		if entries := vsphere.Entries(driver); entries > 60 || r.sim.SessionObjects() != 1 {
			r.Errorf("%d entries in the driver, %d objects on the server", entries, r.sim.SessionObjects())
		}
	})
}

func TestEndedSessionIsNeverAnAnswer(t *testing.T) {
	for _, opts := range []*vsphere.Options{nil, bulkReads} {
		simulate(t, vspheresim.Options{}, nil, func(r rig) {
			owner, login, err := r.sim.Connect()
			r.Must(err)
			r.Client = newClient(r, must(vsphere.New([]vsphere.VCenter{{Client: owner}}, opts)))
			query := r.Populate(1, 1)[0]
			node, v := query.Node, query.Volumes[0]
			r.verify(node, v)

			r.sim.DropSessions()
			wantFailure(r, r.verify(node, v).Volumes[v], nil, backoff.Blocked)
			wantFailure(r, r.detach(node, v).Volumes[v], nil, backoff.Blocked)
			r.Must(login(r.Context()))
			wantState(r, r.verify(node, v), volumes.Attached, v)

			// The owner may also replace the session before the driver notices.
			r.sim.DropSessions()
			r.Must(login(r.Context()))
			wantState(r, r.verify(node, v), volumes.Attached, v)
		})
	}
}

func TestRefusedLoginsAreMinutesApart(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		query := r.Populate(1, 1)[0]
		node, v := query.Node, query.Volumes[0]
		r.sim.DropSessions()
		r.failCalls(map[string]types.BaseMethodFault{"Login": &types.InvalidLogin{}})
		for range 30 {
			got := r.verify(node, v).Volumes[v]
			wantFailure(r, got, nil, backoff.Blocked)
			if _, ok := backoff.RetryAfter(got.Err); !ok {
				r.Errorf("error %v has no retry-after", got.Err)
			}
			time.Sleep(10 * time.Second)
		}
		r.wantOp("Login", 3) // The first refusal may be a fluke.
		r.failCalls(nil)
		time.Sleep(90 * time.Second)
		wantState(r, r.verify(node, v), volumes.Attached, v)
	})
}

func TestLoginThatLosesARaceWithTheOwnersIsNoFailure(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		owner, login, err := r.sim.Connect()
		r.Must(err)
		second := func(ctx context.Context) error {
			_ = login(ctx)
			return login(ctx)
		}
		r.Client = newClient(r, must(vsphere.New([]vsphere.VCenter{{Client: owner, Login: second}}, nil)))
		queries := r.Populate(1, 1)
		for range 2 {
			r.sim.DropSessions()
			wantAllAttached(r, r.Client, queries)
		}
	})
}

// endlessUpdates answers every wait with a truncated, empty set.
type endlessUpdates struct{ soap.RoundTripper }

func (e endlessUpdates) RoundTrip(ctx context.Context, request, response soap.HasFault) error {
	if body, ok := response.(*methods.WaitForUpdatesExBody); ok {
		body.Res = &types.WaitForUpdatesExResponse{Returnval: &types.UpdateSet{Version: "1", Truncated: new(true)}}
		return nil
	}
	return e.RoundTripper.RoundTrip(ctx, request, response)
}

func TestEndlessTruncationFallsBackToABulkRead(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		owner, _, err := r.sim.Connect()
		r.Must(err)
		owner.RoundTripper = endlessUpdates{owner.RoundTripper}
		r.Client = newClient(r, must(vsphere.New([]vsphere.VCenter{{Client: owner}}, nil)))
		wantAllAttached(r, r.Client, r.Populate(2, 1))
		r.wantNothingLeft()
	})
}
