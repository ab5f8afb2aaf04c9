package gcepd

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"cloud.google.com/go/compute/apiv1/computepb"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// minPoll and maxPoll space the waits of a server that returns early.
	minPoll = 200 * time.Millisecond
	maxPoll = 10 * time.Second
	// getInterval spaces the reads of an operation that cannot be waited on.
	getInterval = 2 * time.Second
	// maxPollRefusals is how many times in a row a poll may be refused for good,
	// as for lack of permission, before the caller is told.
	maxPollRefusals = 3
	// scanHorizon is how far back an unfiltered search for pending operations looks.
	scanHorizon = time.Hour
	// maxPending bounds the memory that a broken listing can take.
	maxPending = 50_000
)

var errOperationUnknown = backoff.Mark(errors.New("the cloud no longer knows the operation"), backoff.Transient)

// await returns an operation once it is done. A failed poll is repeated, since
// the operation runs on. peers is how many are awaited together, and keeps their
// combined rate of polls down.
func (a *applier) await(ctx context.Context, name string, peers int) (*computepb.Operation, error) {
	start := time.Now()
	for failures, refusals := 0, 0; ; {
		asked := time.Now()
		op, err := a.poll(ctx, name)
		pause := min(max(minPoll*time.Duration(peers), time.Since(start)/50), maxPoll) - time.Since(asked)
		switch class := backoff.ClassOf(err); {
		case err == nil && isDone(op):
			a.ledger.ended(name)
			return op, nil
		case err == nil:
			failures, refusals = 0, 0
		case ctx.Err() != nil:
			return nil, err
		case refusalOf(err).condition == noSuchResource:
			a.ledger.ended(name)
			return nil, errOperationUnknown
		default:
			if class == backoff.Blocked || class == backoff.Permanent {
				if refusals++; refusals == maxPollRefusals {
					return nil, err
				}
			}
			retryAfter, _ := backoff.RetryAfter(err)
			pause = max(pause, min(minPoll<<min(failures, 6), maxPoll), retryAfter)
			failures++
		}
		if err := backoff.Sleep(ctx, pause); err != nil {
			return nil, err
		}
	}
}

// poll waits on an operation or, while the smaller quota for waits is spent, gets it.
func (a *applier) poll(ctx context.Context, name string) (*computepb.Operation, error) {
	if a.gate.Cooldown(waitCall(a.node).Call) == nil {
		return a.api.waitOperation(ctx, a.gate.Poll, a.node, name)
	}
	if op := a.findPending(ctx, name); op != nil {
		return op, nil
	}
	op, err := a.api.getOperation(ctx, a.gate.Poll, a.node, name)
	if err == nil && !isDone(op) {
		err = backoff.Sleep(ctx, getInterval)
	}
	return op, err
}

// findPending spares a get for each of many operations, by looking for them in
// one listing at the clock's next tick. Nil says nothing of the operation.
func (a *applier) findPending(ctx context.Context, name string) *computepb.Operation {
	if !a.room.busy(a.node) || waitCall(a.node).filterSpent(a.gate) {
		return nil
	}
	if backoff.Sleep(ctx, time.Until(time.Now().Truncate(getInterval).Add(getInterval))) != nil {
		return nil
	}
	pending, _ := a.pending.read(ctx, a.api, a.gate, a.node)
	if i := slices.IndexFunc(pending, func(op *computepb.Operation) bool { return op.GetName() == name }); i >= 0 {
		return pending[i]
	}
	return nil
}

// waitOut returns once the operations are over, however they ended.
func (a *applier) waitOut(ctx context.Context, changes []*volumes.Change, operations []string) error {
	if len(operations) == 0 {
		return nil
	}
	for _, change := range changes {
		change.Progress("waiting for an earlier operation on the node")
	}
	for _, wait := range batching.Chunks(ctx, operations, 1, queueDepth, func(ctx context.Context, name []string) (*computepb.Operation, error) {
		return a.await(ctx, name[0], len(operations))
	}) {
		if wait.Err != nil && !errors.Is(wait.Err, errOperationUnknown) {
			return wait.Err
		}
	}
	return nil
}

// pendingReader finds VMs' pending operations. Batches that start together in a
// zone share one listing. Its zero value is ready.
type pendingReader struct {
	mu    sync.Mutex
	zones map[pendingKey]*zoneReader // only those with callers
}

// pendingKey keeps apart the clients that share a driver.
type pendingKey struct {
	gate *volumes.Gate
	zone zoneRef
}

type zoneReader struct {
	callers   int
	coalescer *batching.Coalescer[string, []*computepb.Operation]
}

// read answers from a listing that was sent after it was called.
func (p *pendingReader) read(ctx context.Context, api *api, gate *volumes.Gate, node nodeRef) ([]*computepb.Operation, error) {
	key := pendingKey{gate, node.zoneRef}
	p.mu.Lock()
	z := p.zones[key]
	if z == nil {
		list := func(ctx context.Context, names []string) (pendingByNode, error) {
			return listPending(ctx, api, gate, key.zone, names)
		}
		z = &zoneReader{coalescer: batching.NewCoalescer(list, &batching.Options{Window: time.Millisecond})}
		if p.zones == nil {
			p.zones = map[pendingKey]*zoneReader{}
		}
		p.zones[key] = z
	}
	z.callers++
	p.mu.Unlock()

	defer func() {
		p.mu.Lock()
		z.callers--
		last := z.callers == 0
		if last {
			delete(p.zones, key)
		}
		p.mu.Unlock()
		if last {
			// Any listing still running has been cancelled, and ends promptly.
			_ = z.coalescer.Wait(context.WithoutCancel(ctx))
		}
	}()
	return z.coalescer.Do(ctx, node.name)
}

type pendingByNode = map[string]batching.Result[[]*computepb.Operation]

// listPending filters on the server. In a zone with a long history that uses up a
// small quota, and until it refills the newest operations are scanned instead.
func listPending(ctx context.Context, api *api, gate *volumes.Gate, zone zoneRef, names []string) (pendingByNode, error) {
	if !newCall("", readQuota, zone.project, zone.region()).filterSpent(gate) {
		found, err := scanPending(ctx, api, gate, zone, names, true)
		if refusalOf(err).condition != filterQuotaSpent {
			return found, err
		}
	}
	return scanPending(ctx, api, gate, zone, names, false)
}

func scanPending(ctx context.Context, api *api, gate *volumes.Gate, zone zoneRef, names []string, filtered bool) (pendingByNode, error) {
	found := make(pendingByNode, len(names))
	for _, name := range names {
		found[name] = batching.Result[[]*computepb.Operation]{}
	}
	seen := map[string]bool{}
	var newest time.Time // By the server's clock.
	return found, batching.Pages(ctx, func(ctx context.Context, token string) (string, error) {
		page, err := api.operationPage(ctx, gate.Read, zone, filtered, token)
		if err != nil {
			return "", err
		}
		if isPartial(page.GetWarning()) || len(seen) > maxPending {
			return "", errPartial(nil)
		}
		next := page.GetNextPageToken()
		for _, op := range page.GetItems() {
			if at, err := time.Parse(time.RFC3339, op.GetInsertTime()); !filtered && err == nil {
				if at.After(newest) {
					newest = at
				} else if newest.Sub(at) > scanHorizon {
					next = ""
				}
			}
			target := splitPath(trimLink(op.GetTargetLink()))
			result, wanted := found[target.name]
			if wanted && target.collection == "instances" && !isDone(op) && !seen[op.GetName()] {
				if !isLabel(op.GetName()) {
					result.Err = volumes.NewError(nil, "a pending operation has no usable name", nil)
				}
				result.Value = append(result.Value, op)
				found[target.name], seen[op.GetName()] = result, true
			}
		}
		return next, nil
	})
}
