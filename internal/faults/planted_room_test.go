package faults

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/volumes"
)

// Few seeds fill a VM's controller, so this takes the driver's real request for another one,
// and changes the call that it was sent for.
func TestFaultsCatchAControllerThatNoAttachWaitsFor(t *testing.T) {
	r := attachBeyondOneController(t)
	r.sends = slices.DeleteFunc(r.sends, func(s send) bool { return !s.makesRoom })
	if len(r.sends) != 1 || len(r.violations) > 0 {
		t.Fatalf("want one request for a controller, got %v and the violations %v", r.sends, r.violations)
	}
	sent := r.sends[0]
	for name, test := range map[string]struct {
		change func(*answer)
		breaks bool
	}{
		"the attach waits":            {func(*answer) {}, false},
		"its caller has given up":     {func(a *answer) { a.gaveUp = sent.left - 1 }, true},
		"it has returned":             {func(a *answer) { a.end = sent.left - 1 }, true},
		"it has not been called yet":  {func(a *answer) { a.start = sent.left + 1 }, true},
		"it is another client's":      {func(a *answer) { a.client++ }, true},
		"it is to another node":       {func(a *answer) { a.node = "other" }, true},
		"only a detach waits instead": {func(a *answer) { a.action = volumes.ActionDetach }, true},
	} {
		attach := answer{
			call:     &call{client: sent.client, end: never, gaveUp: never},
			question: question{pair: pair{sent.node, r.truth.volumes[0]}, action: volumes.ActionAttach},
		}
		test.change(&attach)
		r.answers, r.violations = []answer{attach}, nil
		if r.checkCallers(); r.broke(noCallerNoWrite, "no caller waiting") != test.breaks {
			t.Errorf("%s: the violations are %v, want one: %v", name, r.violations, test.breaks)
		}
	}
}

// attachBeyondOneController records the requests that put more paths on a VM than its controller takes.
func attachBeyondOneController(t *testing.T) *run {
	const disksPerController = 15
	r := &run{kinds: map[volumes.VolumeID]volumeKind{}, byWord: map[string]volumes.VolumeID{}}
	synctest.Test(t, func(t *testing.T) {
		r.t, r.history, r.roundTrip = t, newHistory(), time.Millisecond
		noTrouble := func(volumes.NodeID) operationFault { return operationFault{} }
		for ; ; r.seed++ {
			r.world = vsphereCloud(t, r.scenario, noTrouble)
			if !r.world.has["CNS volumes"] { // CNS would add the controller by itself.
				break
			}
			r.world.Close()
		}
		defer r.world.Close()
		r.truth = newTruth(r.world, r.history)
		node := r.addNode(0)
		var requests []volumes.AttachRequest
		for i := range disksPerController + 1 {
			volume := r.addVolume(fmt.Sprint("vol", i), plain)
			r.truth.volumes = append(r.truth.volumes, volume)
			requests = append(requests, volumes.AttachRequest{Node: node, Volume: volume})
		}
		driver, err := r.world.connect(r.newLink(0))
		r.must(err)
		client, err := volumes.New(driver, nil)
		r.must(err)
		_, err = client.Attach(t.Context(), requests)
		r.must(err)
		r.must(client.Shutdown(t.Context()))
	})
	return r
}
