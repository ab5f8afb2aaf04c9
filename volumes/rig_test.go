package volumes_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

const (
	roundTrip     = 100 * time.Millisecond
	operationTime = 10 * time.Second
	// writeTime is a read, the write, the operation and a confirming read.
	writeTime = 3*roundTrip + operationTime
)

// rig is an in-memory cloud and a client whose driver a test can bend.
type rig struct {
	*testing.T
	*volumestest.Cloud
	driver *bentDriver
	client *volumes.Client
	ctx    context.Context
	start  time.Time
	tasks  sync.WaitGroup
}

// run calls test in virtual time.
func run(t *testing.T, test func(r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		cloud := volumestest.New(&volumestest.Options{RoundTrip: roundTrip, OperationTime: operationTime})
		r := &rig{T: t, Cloud: cloud, driver: &bentDriver{Driver: cloud.Driver()}, ctx: t.Context(), start: time.Now()}
		r.driver.info = cloud.Driver().Info()
		r.connect(nil)
		test(r)
		r.tasks.Wait()
	})
}

// connect replaces the client.
func (r *rig) connect(opts *volumes.Options) {
	client, err := volumes.New(r.driver, opts)
	r.must(err)
	r.client = client
	r.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
		defer cancel()
		r.must(client.Shutdown(ctx))
		if stats := client.Stats(); stats.Pending != 0 || stats.RunningBatches != 0 {
			r.Errorf("after Shutdown: %+v", stats)
		}
	})
}

type bentDriver struct {
	volumes.Driver
	info     volumes.DriverInfo
	locate   func(context.Context, volumes.NodeKey) (volumes.Location, error)
	describe func([]volumes.NodeView) []volumes.NodeView
	apply    func(context.Context, *volumes.Gate, *volumes.Batch) error
}

func (d *bentDriver) Info() volumes.DriverInfo { return d.info }

func (d *bentDriver) Locate(ctx context.Context, g *volumes.Gate, node volumes.NodeKey) (volumes.Location, error) {
	if d.locate != nil {
		return d.locate(ctx, node)
	}
	return d.Driver.Locate(ctx, g, node)
}

func (d *bentDriver) Describe(ctx context.Context, g *volumes.Gate, queries []volumes.NodeQuery) ([]volumes.NodeView, error) {
	views, err := d.Driver.Describe(ctx, g, queries)
	if d.describe != nil && err == nil {
		views = d.describe(views)
	}
	return views, err
}

func (d *bentDriver) Apply(ctx context.Context, g *volumes.Gate, b *volumes.Batch) error {
	if d.apply != nil {
		return d.apply(ctx, g, b)
	}
	return d.Driver.Apply(ctx, g, b)
}

// fill adds a node that holds n volumes.
func (r *rig) fill(name string, n int) volumes.Query {
	query := volumes.Query{Node: r.AddNode(name), Volumes: r.newVolumes(name, n)}
	for _, volume := range query.Volumes {
		r.must(r.Attach(query.Node, volume))
	}
	return query
}

func (r *rig) newVolumes(prefix string, n int) []volumes.VolumeID {
	ids := make([]volumes.VolumeID, n)
	for i := range ids {
		ids[i] = r.AddVolume(fmt.Sprintf("%x-%02d", prefix, i))
	}
	return ids
}

func (r *rig) attach(ctx context.Context, node volumes.NodeID, volume volumes.VolumeID) error {
	_, err := r.client.AttachOne(ctx, volumes.AttachRequest{Node: node, Volume: volume})
	return err
}

func (r *rig) detach(ctx context.Context, node volumes.NodeID, volume volumes.VolumeID) error {
	_, err := r.client.DetachOne(ctx, volumes.DetachRequest{Node: node, Volume: volume})
	return err
}

func (r *rig) verify(queries ...volumes.Query) volumes.Report {
	r.Helper()
	report, err := r.client.Verify(r.ctx, queries)
	r.must(err)
	return report
}

// background starts a task, and returns when it has blocked.
func (r *rig) background(task func() error) {
	r.tasks.Go(func() {
		if err := task(); err != nil {
			r.Error(err)
		}
	})
	synctest.Wait()
}

func (r *rig) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(r.ctx, d)
	r.Cleanup(cancel)
	return ctx
}

// faultWhen gives the matching requests a fault.
func (r *rig) faultWhen(fault volumestest.Fault, match func(volumestest.Request) bool) {
	r.SetFaults(func(request volumestest.Request) volumestest.Fault {
		if match(request) {
			return fault
		}
		return volumestest.Fault{}
	})
}

func isWrite(request volumestest.Request) bool { return request.Write }
func always(volumestest.Request) bool          { return true }

func (r *rig) elapsed() time.Duration { return time.Since(r.start) }

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) wantErr(err error, class backoff.Class, targets ...error) {
	r.Helper()
	if backoff.ClassOf(err) != class {
		r.Errorf("error %v has class %q, want %q", err, backoff.ClassOf(err), class)
	}
	for _, target := range targets {
		if !errors.Is(err, target) {
			r.Errorf("error %v is not %v", err, target)
		}
	}
}

func (r *rig) holds(node volumes.NodeID, volume volumes.VolumeID) bool {
	holders, _ := r.Holders(volume)
	_, ok := holders[node]
	return ok
}

func want[T comparable](r *rig, what string, got, want T) {
	r.Helper()
	if got != want {
		r.Errorf("%s: got %v, want %v", what, got, want)
	}
}
