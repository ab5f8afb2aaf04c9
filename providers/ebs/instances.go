package ebs

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

// instanceLookup reads instances so that none can fail another's answer.
//
// A list of IDs is the cheapest call, but one unknown ID fails it. A filter is
// immune to that, but takes a fifth as many, and fails whole while any zone is
// impaired. So IDs come first, then filters, and then lists split by zone.
type instanceLookup struct {
	driver *Driver
	gate   *volumes.Gate

	mu     sync.Mutex
	found  map[string]*instance
	failed map[string]error
}

// readInstances looks up distinct IDs. One that is in neither result was missing
// from a successful lookup.
func (d *Driver) readInstances(ctx context.Context, gate *volumes.Gate, ids []string) (found map[string]*instance, failed map[string]error) {
	l := &instanceLookup{driver: d, gate: gate, found: make(map[string]*instance, len(ids)), failed: map[string]error{}}
	var expected, missing []string
	for _, id := range ids {
		if d.directory.lookup(id).missingSince.IsZero() {
			expected = append(expected, id)
		} else {
			missing = append(missing, id)
		}
	}
	var aside sync.WaitGroup
	if len(missing) > 0 {
		aside.Go(func() { l.byFilter(ctx, missing) })
	}
	l.each(ctx, slices.Collect(slices.Chunk(expected, maxIDs)), l.byID)
	aside.Wait()
	return l.found, l.failed
}

// each reads groups in parallel. An error fails the IDs of its group.
func (l *instanceLookup) each(ctx context.Context, groups [][]string, read func(context.Context, []string) error) {
	run := func(ctx context.Context, one [][]string) (struct{}, error) { return struct{}{}, read(ctx, one[0]) }
	for _, chunk := range batching.Chunks(ctx, groups, 1, parallelChunks, run) {
		if chunk.Err != nil {
			l.fail(chunk.Items[0], chunk.Err)
		}
	}
}

func (l *instanceLookup) byID(ctx context.Context, ids []string) error {
	err := l.fetch(ctx, ids, ec2.DescribeInstancesInput{InstanceIds: ids})
	switch {
	case isBadInstanceID(err):
		l.byFilter(ctx, ids)
		return nil
	case isServerFault(err) && len(ids) > 1:
		if groups := l.splitByZone(ctx, ids); len(groups) > 1 {
			l.each(ctx, groups, l.byShrinkingList)
			return nil
		}
	}
	return err
}

func (l *instanceLookup) byFilter(ctx context.Context, ids []string) {
	var mu sync.Mutex
	var unserved []string
	l.each(ctx, slices.Collect(slices.Chunk(ids, maxFilterValues)), func(ctx context.Context, ids []string) error {
		err := l.fetch(ctx, ids, ec2.DescribeInstancesInput{Filters: []types.Filter{filter("instance-id", ids...)}})
		if !isServerFault(err) {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		unserved = append(unserved, ids...)
		return nil
	})
	l.each(ctx, l.splitByZone(ctx, unserved), l.byShrinkingList)
}

// byShrinkingList is for when filters do not work. It drops the IDs that each
// error names, which may be only some of the bad ones, and asks again. The
// directory keeps them apart, so the next lookup starts where this one gave up.
func (l *instanceLookup) byShrinkingList(ctx context.Context, ids []string) error {
	const maxCalls = 16
	for calls := 1; len(ids) > 0; calls++ {
		err := l.fetch(ctx, ids, ec2.DescribeInstancesInput{InstanceIds: ids})
		if err == nil {
			break
		}
		rest := ids
		if isBadInstanceID(err) {
			_, message := apiError(err)
			named := strings.FieldsFunc(message, notInZoneName)
			rest = nil
			for _, id := range ids {
				if len(ids) == 1 || slices.Contains(named, id) {
					l.driver.directory.record(id, nil)
				} else {
					rest = append(rest, id)
				}
			}
			err = errNotIsolated
		}
		if len(rest) == len(ids) || calls == maxCalls {
			l.fail(rest, err)
			break
		}
		ids = rest
	}
	return nil
}

// splitByZone groups IDs so that an impaired zone, or an instance known to be
// missing, fails no other group. Zones not yet known are asked of the volumes.
func (l *instanceLookup) splitByZone(ctx context.Context, ids []string) [][]string {
	d := l.driver
	unplaced := slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return d.directory.lookup(id) != directoryEntry{} })
	if len(ids) > 1 {
		attached, _ := d.readVolumes(ctx, l.gate, byInstance, unplaced) // What fails stays unplaced.
		for _, v := range attached {
			for _, a := range v.attachments {
				d.directory.hintZone(a.instance, v.zone)
			}
		}
	}
	byZone := map[string][]string{}
	for _, id := range ids {
		entry := d.directory.lookup(id)
		if !entry.missingSince.IsZero() {
			entry.zone += " missing"
		}
		byZone[entry.zone] = append(byZone[entry.zone], id)
	}
	var groups [][]string
	for _, zone := range slices.Sorted(maps.Keys(byZone)) {
		groups = slices.AppendSeq(groups, slices.Chunk(byZone[zone], maxIDs))
	}
	return groups
}

// fetch records an answer for each of ids, or for none.
func (l *instanceLookup) fetch(ctx context.Context, ids []string, input ec2.DescribeInstancesInput) error {
	found, err := l.driver.fetchInstances(ctx, l.gate, input, ids...)
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, id := range ids {
		i := found[id]
		l.driver.directory.record(id, i)
		if i != nil {
			l.found[id] = i
		}
	}
	return nil
}

func (l *instanceLookup) fail(ids []string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, id := range ids {
		l.failed[id] = err
	}
}
