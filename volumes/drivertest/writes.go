package drivertest

import (
	"errors"
	"slices"
	"sync"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

func testAttachAndDetach(r *rig) {
	var attaches []volumes.AttachRequest
	var detaches []volumes.DetachRequest
	bystanders := map[volumes.NodeID]volumes.VolumeID{}
	for range 2 {
		node := r.node()
		bystanders[node] = r.attached(node)
		for range 3 {
			volume := r.volume()
			attaches = append(attaches, volumes.AttachRequest{Node: node, Volume: volume})
			detaches = append(detaches, volumes.DetachRequest{Node: node, Volume: volume})
		}
	}
	before := r.cloud.Traffic()

	report, err := r.client.Attach(r.ctx, attaches)
	r.must(err)
	for _, request := range attaches {
		r.wantIn(report, request.Node, request.Volume, volumes.Attached)
	}
	report, err = r.client.Detach(r.ctx, detaches)
	r.must(err)
	for _, request := range detaches {
		r.wantIn(report, request.Node, request.Volume, volumes.Detached)
		r.wantHolders(request.Volume)
	}
	for node, volume := range bystanders {
		r.wantHolders(volume, node)
	}

	r.must(r.client.Shutdown(r.ctx))
	r.wantAllCallsGated(before.Calls)
}

// wantAllCallsGated checks that the cloud got no request, such as an SDK's retry,
// that the client does not know of. A cancelled one may not have arrived.
func (r *rig) wantAllCallsGated(callsBefore int) {
	r.Helper()
	if got, gated := r.cloud.Traffic().Calls-callsBefore, r.client.Stats().Calls; r.countsTraffic() && int64(got) > gated {
		r.Errorf("the cloud got %d requests, but only %d passed the gate", got, gated)
	}
}

func testIdempotent(r *rig) {
	node, volume := r.node(), r.volume()
	first, err := r.attach(r.ctx, node, volume)
	r.must(err)
	for range 2 {
		again, _ := r.attach(r.ctx, node, volume)
		r.wantState(again, node, volume, volumes.Attached)
		if again.Device != first.Device {
			r.Errorf("a repeat attach moved the volume from %q to %q", first.Device, again.Device)
		}
		r.restart()
	}
	for range 2 {
		for range 2 {
			result, _ := r.detach(r.ctx, node, volume)
			r.wantState(result, node, volume, volumes.Detached)
		}
		r.restart()
	}
	again, _ := r.attach(r.ctx, node, volume)
	r.wantState(again, node, volume, volumes.Attached)
}

func testConcurrentCallers(r *rig) {
	node := r.node()
	leaving := []volumes.VolumeID{r.attached(node), r.attached(node)}
	devices := make([]string, 6)
	var callers sync.WaitGroup
	for i := range devices {
		volume := r.volume()
		callers.Go(func() {
			result, _ := r.attach(r.ctx, node, volume)
			r.wantState(result, node, volume, volumes.Attached)
			devices[i] = result.Device
		})
	}
	for _, volume := range leaving {
		callers.Go(func() {
			result, _ := r.detach(r.ctx, node, volume)
			r.wantState(result, node, volume, volumes.Detached)
		})
	}
	callers.Wait()
	if distinct := slices.Compact(slices.Sorted(slices.Values(devices))); len(distinct) != len(devices) {
		r.Errorf("two volumes share a device: %q", devices)
	}
}

func testAttachedElsewhere(r *rig) {
	holder, node := r.node(), r.node()
	held, free := r.attached(holder), r.volume()

	report, _ := r.client.Attach(r.ctx, []volumes.AttachRequest{{Node: node, Volume: held}, {Node: node, Volume: free}})
	r.wantHeldBy(report.Volume(node, held).Err, holder)
	r.wantIn(report, node, free, volumes.Attached)

	result, _ := r.detach(r.ctx, node, held)
	r.wantState(result, node, held, volumes.Detached)
	r.wantHolders(held, holder)
}

func testAttachedToStoppedNode(r *rig) {
	holder, node := r.node(), r.node()
	held := r.attached(holder)
	r.must(r.cloud.StopNode(holder))
	r.wantIn(r.verify(ask(holder, held)), holder, held, volumes.Attached)

	_, err := r.attach(r.ctx, node, held)
	r.wantHeldBy(err, holder)
	r.wantHolders(held, holder)
}

func (r *rig) wantHeldBy(err error, holder volumes.NodeID) {
	r.Helper()
	r.wantErr(err, volumes.ErrAttachedElsewhere)
	if held, ok := errors.AsType[*volumes.HeldError](err); !ok || !slices.Equal(held.Holders, []volumes.NodeID{holder}) {
		r.Errorf("error %v does not name the holder %q", err, holder)
	}
	r.wantClass(err, backoff.Conflict)
}

func (r *rig) wantClass(err error, want backoff.Class) {
	r.Helper()
	if got := backoff.ClassOf(err); got != want {
		r.Errorf("error %v has class %q, want %q", err, got, want)
	}
}

func testMissingVolume(r *rig) {
	node := r.node()
	first, missing, last := r.volume(), r.volume(), r.volume()
	r.must(r.cloud.DeleteVolume(missing))

	report, _ := r.client.Attach(r.ctx, []volumes.AttachRequest{
		{Node: node, Volume: first}, {Node: node, Volume: missing}, {Node: node, Volume: last},
	})
	r.wantErr(report.Volume(node, missing).Err, volumes.ErrVolumeNotFound)
	r.wantIn(report, node, first, volumes.Attached)
	r.wantIn(report, node, last, volumes.Attached)

	r.wantIn(r.verify(ask(node, missing)), node, missing, volumes.Detached)
	report, err := r.client.Detach(r.ctx, []volumes.DetachRequest{{Node: node, Volume: missing}, {Node: node, Volume: last}})
	r.must(err)
	r.wantIn(report, node, missing, volumes.Detached)
	r.wantIn(report, node, last, volumes.Detached)
}

func testBootDisk(r *rig) {
	if r.harness.BootVolume == nil {
		r.Skip("the harness has no BootVolume")
	}
	node := r.node()
	boot := r.harness.BootVolume(r.cloud, node)
	r.must(r.cloud.StopNode(node)) // Clouds do let a stopped node's boot disk go.

	_, err := r.detach(r.ctx, node, boot)
	r.wantErr(err, volumes.ErrUnsupported)
	if got := r.verify(ask(node, boot)).Volume(node, boot); got.State != volumes.Attached {
		r.Errorf("the boot disk is %v with error %v", got.State, got.Err)
	}
}

type foreignOptions struct{}

func (foreignOptions) Provider() string { return "another cloud" }

// testOptions checks that each option is either honoured or refused before any call.
func testOptions(r *rig) {
	node, other := r.node(), r.node()
	refused := func(write func() error) bool {
		r.Helper()
		calls := r.client.Stats().Calls
		err := write()
		if !errors.Is(err, volumes.ErrUnsupported) {
			return false
		}
		if made := r.client.Stats().Calls - calls; made > 0 {
			r.Errorf("%v, but only after %d calls", err, made)
		}
		return true
	}
	var result volumes.VolumeResult
	attach := func(request volumes.AttachRequest) func() error {
		return func() error {
			result, _ = r.client.AttachOne(r.ctx, request)
			return result.Err
		}
	}

	volume := r.volume()
	if !refused(attach(volumes.AttachRequest{Node: node, Volume: volume, Options: foreignOptions{}})) {
		r.Error("another provider's options were accepted")
	}
	if !refused(attach(volumes.AttachRequest{Node: node, Volume: volume, ReadOnly: true})) {
		r.wantState(result, node, volume, volumes.Attached)
		if !result.ReadOnly || !r.verify(ask(node, volume)).Volume(node, volume).ReadOnly {
			r.Error("a read-only attach is not reported read-only")
		}
		_, err := r.attach(r.ctx, node, volume)
		r.wantErr(err, volumes.ErrIncompatible)
	}

	exclusive := r.attached(other)
	if _, err := r.client.AttachOne(r.ctx, volumes.AttachRequest{Node: node, Volume: exclusive, Shared: true}); err == nil {
		r.Error("a volume that is not shareable was shared")
	}
	r.wantHolders(exclusive, other)

	forced := func() error {
		result, _ = r.client.DetachOne(r.ctx, volumes.DetachRequest{Node: other, Volume: exclusive, Force: true})
		return result.Err
	}
	if !refused(forced) {
		r.wantState(result, other, exclusive, volumes.Detached)
	}

	taken := r.attached(other)
	if !refused(attach(volumes.AttachRequest{Node: node, Volume: taken, Force: true})) {
		r.wantState(result, node, taken, volumes.Attached)
	}
}

func testMove(r *rig) {
	from, to, gone := r.node(), r.node(), r.node()
	first, second, stays := r.attached(from), r.attached(from), r.attached(from)
	r.must(r.cloud.DeleteNode(gone))
	moves := []volumes.MoveRequest{
		{Volume: first, From: from, To: to}, {Volume: second, From: from, To: to}, {Volume: stays, From: from, To: gone},
	}
	for range 2 {
		report, err := r.client.Move(r.ctx, moves)
		r.wantErr(err, volumes.ErrNodeNotFound)
		for _, volume := range []volumes.VolumeID{first, second} {
			r.wantIn(report, from, volume, volumes.Detached)
			r.wantIn(report, to, volume, volumes.Attached)
		}
		r.wantHolders(stays, from)
	}
}
