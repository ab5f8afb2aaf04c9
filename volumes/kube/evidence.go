package kube

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/internal/expiring"
)

const (
	// confirmDelay separates the two reads that must both show a VM stopped or gone. The
	// second catches a stale read, or a VM that was only restarting or being registered again.
	confirmDelay = 2 * time.Second
	// evidencePatience is how long a verdict waits for reads of other Nodes. It is half of
	// the 10 s by which a hung zone may delay another.
	evidencePatience = 5 * time.Second
	// maxWitnesses is how many VMs are asked for, of which one must be shown. Several allow
	// for some that have just been deleted, or are in a hung zone.
	maxWitnesses = 8

	// A census costs a pass over all Nodes, so it serves many verdicts. One that lets a VM
	// count as gone lasts well under the grace period of any Node that it has missed. One
	// that does not is taken again as often as controllers retry.
	censusLife, retryDoubtAfter = time.Minute, 5 * time.Second
	// sightingLife bounds memory as Nodes come and go. It is several of Failover's surveys.
	sightingLife = time.Hour
)

// evidence remembers what a client's reads have shown, and makes the further reads that
// the rule in gone.go needs. Concurrent verdicts share them.
type evidence struct {
	scope
	nodes              func() ([]*corev1.Node, error)
	disks              func(*corev1.Node) []volumes.VolumeID
	witnesses, counter *batching.Coalescer[goneLimits, inquiry]

	mu        sync.Mutex
	sightings expiring.Map[volumes.NodeKey, *sighting]
	reading   map[volumes.NodeKey]bool // by ask
	// anyShownAt is when the latest read that found a VM was sent, and witness is a Node
	// whose VM was found for a verdict. It is tried first for the next.
	anyShownAt time.Time
	witness    *corev1.Node
	// markedAt is when the control plane last marked the Node of a gone VM unreachable.
	markedAt time.Time
	// These are the latest search for a witness, and the latest census by its limits.
	search   inquiry
	censuses map[goneLimits]inquiry
}

// inquiry is the outcome of reading other Nodes' VMs.
type inquiry struct {
	began, ended time.Time
	census       census
	readErr      error // of some read that failed
}

// stillAnswers reports whether a verdict may rest on this inquiry, even one that is against it.
func (q inquiry) stillAnswers(s sighting) bool {
	return q.began.After(s.goneSince) && time.Since(q.ended) < retryDoubtAfter
}

func newEvidence(s scope, nodes func() ([]*corev1.Node, error), disks func(*corev1.Node) []volumes.VolumeID) *evidence {
	e := &evidence{scope: s, nodes: nodes, disks: disks, reading: map[volumes.NodeKey]bool{}, censuses: map[goneLimits]inquiry{}}
	e.sightings.Life = sightingLife
	e.witnesses, e.counter = sharedInquiry(e.findWitness), sharedInquiry(e.takeCensus)
	return e
}

// sharedInquiry returns a way to make one inquiry for all the callers who want it at a time.
func sharedInquiry(inquire func(context.Context, goneLimits) (inquiry, error)) *batching.Coalescer[goneLimits, inquiry] {
	return batching.NewCoalescer(func(ctx context.Context, all []goneLimits) (map[goneLimits]batching.Result[inquiry], error) {
		results := map[goneLimits]batching.Result[inquiry]{}
		for _, limits := range all {
			q, err := inquire(ctx, limits)
			results[limits] = batching.Result[inquiry]{Value: q, Err: err}
		}
		return results, nil
	}, nil)
}

func (e *evidence) sightingOf(node *corev1.Node) sighting {
	key := e.refOf(node).Key
	e.mu.Lock()
	defer e.mu.Unlock()
	if s, ok := e.sightings.Get(key, time.Now()); ok {
		return *s
	}
	return sighting{}
}

// record adds a read that has just ended, and that accepted an answer as old as maxAge.
func (e *evidence) record(node *corev1.Node, vm volumes.NodeResult, sent time.Time, maxAge time.Duration) {
	if vm.State != volumes.NodeGone { // The client never answers that from its cache.
		sent = sent.Add(-maxAge)
	}
	e.update(node, func(s *sighting) {
		if c := readyCondition(node); c.Status == corev1.ConditionUnknown && vm.State == volumes.NodeGone {
			e.markedAt = latest(e.markedAt, c.LastTransitionTime.Time)
		}
		*s = s.with(node, vm, sent, e.markedAt)
		e.anyShownAt = latest(e.anyShownAt, s.shownAt)
	})
}

// update calls change with the mutex held, unless the Node is no VM of this cloud.
func (e *evidence) update(node *corev1.Node, change func(*sighting)) {
	key := e.refOf(node).Key
	if key == "" {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	now := time.Now()
	s, ok := e.sightings.Get(key, now)
	if !ok {
		s = &sighting{}
	}
	change(s)
	e.sightings.Put(key, s, now)
}

// judge reads a VM, and turns a "gone" that does not count into an error. current returns
// the Node as it is at that moment.
func (e *evidence) judge(
	ctx context.Context, current func() *corev1.Node, limits goneLimits, maxAge time.Duration, read func(maxAge time.Duration) volumes.NodeResult,
) volumes.NodeResult {
	for {
		if e.sightingOf(current()).isGone() {
			maxAge = 0 // The cache has no such answer, and each miss costs a pass over it.
		}
		sent := time.Now()
		vm, node := read(maxAge), current()
		if e.record(node, vm, sent, maxAge); vm.Err != nil || vm.State != volumes.NodeGone {
			return vm
		}
		s := e.sightingOf(node)
		err := s.doubt(node, limits)
		if confirmed := s.isGone() && sent.Sub(s.goneSince) >= confirmDelay; err == nil && !confirmed {
			if err = backoff.Mark(backoff.Sleep(ctx, confirmDelay), backoff.Transient); err == nil {
				continue
			}
		}
		if err == nil {
			err = e.doubt(ctx, node, limits)
		}
		if err != nil {
			return volumes.NodeResult{Err: err}
		}
		return vm
	}
}

// doubt applies the rule to a VM that two recorded reads, confirmDelay apart, have shown gone.
func (e *evidence) doubt(ctx context.Context, node *corev1.Node, limits goneLimits) error {
	s := e.sightingOf(node)
	if err := s.doubt(node, limits); err != nil {
		return err
	}
	if !s.wasShown() {
		if err := e.doubtCoverage(ctx, e.refOf(node).Shard, s, limits); err != nil {
			return err
		}
	}
	if err := e.doubtCredentials(ctx, s); err != nil {
		return err
	}
	if !s.wasShown() {
		if err := e.findDisk(ctx, node); err != nil {
			return err
		}
	}
	if !e.sightingOf(node).isGone() {
		return inDoubt("but another read has just shown it")
	}
	return nil
}

// findDisk is doubtDisks, and remembers a success, since a gate goes on asking.
func (e *evidence) findDisk(ctx context.Context, node *corev1.Node) error {
	disks := e.disks(node)
	if len(disks) == 0 || e.sightingOf(node).diskShown {
		return nil
	}
	if err := doubtDisks(ctx, e.client, vmOf(node), disks); err != nil {
		return err
	}
	e.update(node, func(s *sighting) { s.diskShown = true })
	return nil
}

// doubtCredentials requires some VM to have been shown since this one went. Credentials
// can be replaced, or lose their role, after they have shown the whole cluster.
func (e *evidence) doubtCredentials(ctx context.Context, s sighting) error {
	e.mu.Lock()
	proven, search := e.anyShownAt.After(s.goneSince), e.search
	e.mu.Unlock()
	if !proven && !search.stillAnswers(s) {
		var err error
		if search, err = e.witnesses.Do(ctx, goneLimits{}); err != nil {
			return backoff.Mark(err, backoff.Transient)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.anyShownAt.After(s.goneSince):
		return nil
	case search.readErr != nil:
		return fmt.Errorf("%w: %w", errOthersUnread, search.readErr)
	default:
		return errNoLiveVM
	}
}

func (e *evidence) doubtCoverage(ctx context.Context, shard string, s sighting, limits goneLimits) error {
	e.mu.Lock()
	q := e.censuses[limits]
	e.mu.Unlock()
	// A census from before this VM went has not counted it for the brake.
	countedIt := q.began.After(s.goneSince) || q.census.coversEveryLiveNode()
	if countedIt && time.Since(q.ended) < censusLife && q.census.doubt(shard, limits) == nil {
		return nil
	}
	if !q.stillAnswers(s) {
		var err error
		if q, err = e.counter.Do(ctx, limits); err != nil {
			return backoff.Mark(err, backoff.Transient)
		}
	}
	err := q.census.doubt(shard, limits)
	if errors.Is(err, errOthersUnread) && q.readErr != nil {
		return fmt.Errorf("%w: %w", err, q.readErr)
	}
	return err
}

func (e *evidence) nodesInScope() ([]*corev1.Node, error) {
	nodes, err := e.nodes()
	return slices.DeleteFunc(nodes, func(node *corev1.Node) bool { return !e.covers(node) }), err
}

// takeCensus reads the VMs that the credentials have not answered for, and counts.
func (e *evidence) takeCensus(ctx context.Context, limits goneLimits) (inquiry, error) {
	q := inquiry{began: time.Now()}
	nodes, err := e.nodesInScope()
	if err != nil {
		return q, err
	}
	var unknown []*corev1.Node
	for _, node := range nodes {
		s := e.sightingOf(node)
		silentAndGone := s.isGone() && !isHeartbeating(node)
		if !s.wasShown() && !silentAndGone {
			unknown = append(unknown, node)
		}
	}
	// A large read outlasts the patience, and then serves the next census.
	q.readErr = awaitShards(ctx, e.ask(context.WithoutCancel(ctx), unknown), func() bool { return false })
	for _, node := range nodes {
		q.census.add(node, e.refOf(node).Shard, e.sightingOf(node), limits)
	}
	q.ended = time.Now()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.censuses[limits] = q
	return q, nil
}

// findWitness reads a few VMs, until one is shown.
func (e *evidence) findWitness(ctx context.Context, _ goneLimits) (inquiry, error) {
	q := inquiry{began: time.Now()}
	found := func() bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		return !e.anyShownAt.Before(q.began)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	e.mu.Lock()
	last := e.witness
	e.mu.Unlock()
	if last != nil {
		// It gets only a moment, since its zone may be the one that hangs.
		moment, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if _ = awaitShards(moment, e.ask(ctx, []*corev1.Node{last}), found); found() {
			return q, nil
		}
	}
	nodes, err := e.nodesInScope()
	if err != nil {
		return q, err
	}
	nodes = e.likelyWitnesses(nodes)
	q.readErr = awaitShards(ctx, e.ask(ctx, nodes), found)
	last = nil
	if i := slices.IndexFunc(nodes, func(node *corev1.Node) bool { return !e.sightingOf(node).shownAt.Before(q.began) }); i >= 0 {
		last = nodes[i]
	}
	q.ended = time.Now()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.witness, e.search = last, q
	return q, nil
}

// likelyWitnesses picks the Nodes whose VMs are most likely to be shown, from as many
// shards as it can. A failed try lowers a Node's chances, so the next picks others.
func (e *evidence) likelyWitnesses(nodes []*corev1.Node) []*corev1.Node {
	var live, silent, doubtful []*corev1.Node
	for _, node := range nodes {
		s := e.sightingOf(node)
		lastReadFailed := s.askedAt.After(s.shownAt) && !s.isGone()
		switch {
		case s.isGone() && !isHeartbeating(node): // It is as much in doubt as the VM that is judged.
		case s.isGone() || lastReadFailed:
			doubtful = append(doubtful, node)
		case isHeartbeating(node):
			live = append(live, node)
		default:
			silent = append(silent, node)
		}
	}
	var firstOfShard, others []*corev1.Node
	shards := map[string]bool{}
	for _, node := range slices.Concat(live, silent, doubtful) {
		if shard := e.refOf(node).Shard; !shards[shard] && len(firstOfShard) < maxWitnesses/2 {
			shards[shard], firstOfShard = true, append(firstOfShard, node)
		} else if len(others) < maxWitnesses {
			others = append(others, node)
		}
	}
	picked := append(firstOfShard, others...)
	return picked[:min(len(picked), maxWitnesses)]
}

// ask reads and records VMs in the background, each shard by itself. It leaves out those
// that it is reading already. The channel gets one value for each shard, which is the error
// of some read that failed, and its capacity is their number.
func (e *evidence) ask(ctx context.Context, nodes []*corev1.Node) <-chan error {
	byShard := map[string]map[volumes.NodeKey]*corev1.Node{}
	for _, node := range nodes {
		ref := e.refOf(node)
		if !e.setReading(ref.Key, true) {
			continue
		}
		if byShard[ref.Shard] == nil {
			byShard[ref.Shard] = map[volumes.NodeKey]*corev1.Node{}
		}
		byShard[ref.Shard][ref.Key] = node
	}
	ended := make(chan error, len(byShard))
	for _, shard := range byShard {
		go func() { ended <- e.readShard(ctx, shard) }()
	}
	return ended
}

// setReading reports whether it changed anything.
func (e *evidence) setReading(key volumes.NodeKey, reading bool) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	changed := e.reading[key] != reading
	if delete(e.reading, key); reading {
		e.reading[key] = true
	}
	return changed
}

func (e *evidence) readShard(ctx context.Context, nodes map[volumes.NodeKey]*corev1.Node) (someErr error) {
	queries := make([]volumes.Query, 0, len(nodes))
	for _, node := range nodes {
		queries = append(queries, volumes.Query{Node: vmOf(node)})
	}
	sent := time.Now()
	report := readInBulk(ctx, e.client, queries)
	for key, node := range nodes {
		vm := report.Nodes[vmOf(node)]
		if vm.Err != nil {
			someErr = vm.Err
		}
		e.record(node, vm, sent, 0)
		e.setReading(key, false)
	}
	return someErr
}

// awaitShards waits for the shards of one ask, for evidencePatience at most, or until there is enough.
func awaitShards(ctx context.Context, shards <-chan error, enough func() bool) (someErr error) {
	ctx, cancel := context.WithTimeout(ctx, evidencePatience)
	defer cancel()
	for range cap(shards) {
		select {
		case err := <-shards:
			if err != nil {
				someErr = err
			}
		case <-ctx.Done():
			return ctx.Err()
		}
		if enough() {
			return nil
		}
	}
	return someErr
}
