package gcepd

import (
	"maps"
	"sync"
	"time"

	"cloud.google.com/go/compute/apiv1/computepb"
	"github.com/google/uuid"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// requestAge is how long a request with an unknown outcome is remembered: the
	// least time for which GCE keeps a finished operation.
	requestAge    = time.Hour
	sweepInterval = time.Minute
)

// mutation is all that an attach or a detach says. Two that are equal, sent to
// the same incarnation of a VM, may share a request ID.
type mutation struct {
	action          volumes.Action
	disk            diskRef
	device          string
	readOnly, force bool
	instanceID      uint64
}

// requestRecord is a mutation whose outcome is not known yet. Its first three fields
// never change; the ledger's lock guards the rest.
type requestRecord struct {
	mutation
	id string
	// key is how the client spelled the disk.
	key volumes.VolumeKey

	// owned means that an Apply is sending it or waiting for it.
	owned bool
	// lost means that it was sent at least once with no clear reply.
	lost bool
	// operation is empty until the cloud has named it.
	operation string
	touched   time.Time
}

// ledger remembers this driver's requests until their outcome is known. An
// operation does not name its disk, so only the ledger can tell which changes one
// could overturn. Its zero value is empty.
type ledger struct {
	mu    sync.Mutex
	nodes map[nodeRef]*nodeLedger
	swept time.Time
}

// nodeLedger is one VM's part of the ledger, shared by its concurrent batches.
type nodeLedger struct {
	mu       *sync.Mutex
	batches  int
	requests map[diskRef]*requestRecord
	queue    vmQueue
}

// open returns a node's ledger, which the caller must close.
func (l *ledger) open(node nodeRef) *nodeLedger {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.nodes == nil {
		l.nodes = map[nodeRef]*nodeLedger{}
	}
	if time.Since(l.swept) >= sweepInterval {
		l.swept = time.Now()
		maps.DeleteFunc(l.nodes, func(_ nodeRef, n *nodeLedger) bool {
			maps.DeleteFunc(n.requests, func(_ diskRef, r *requestRecord) bool { return !r.owned && time.Since(r.touched) > requestAge })
			return n.idle()
		})
	}
	n := l.nodes[node]
	if n == nil {
		n = &nodeLedger{mu: &l.mu, requests: map[diskRef]*requestRecord{}}
		l.nodes[node] = n
	}
	if n.batches++; n.batches == 1 {
		n.queue.reset()
	}
	return n
}

func (l *ledger) close(node nodeRef) {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := l.nodes[node]
	if n.batches--; n.idle() {
		delete(l.nodes, node)
	}
}

// running returns the mutations whose operation is being waited for on a node.
func (l *ledger) running(node nodeRef) (running []mutation) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := l.nodes[node]; n != nil {
		for _, r := range n.requests {
			if r.owned && r.operation != "" {
				running = append(running, r.mutation)
			}
		}
	}
	return running
}

func (n *nodeLedger) idle() bool { return n.batches == 0 && len(n.requests) == 0 }

// recognise matches the node's pending operations to requests. It returns the
// attaches and detaches that match none, which could be for any disk, and how
// many operations of other kinds there are.
func (n *nodeLedger) recognise(pending []*computepb.Operation) (unknown []string, others int) {
	n.mu.Lock()
	defer n.mu.Unlock()
next:
	for _, op := range pending {
		if kind := op.GetOperationType(); kind != "attachDisk" && kind != "detachDisk" {
			others++
			continue
		}
		for _, r := range n.requests {
			if r.id == op.GetClientOperationId() || r.operation == op.GetName() {
				r.operation = op.GetName()
				continue next
			}
		}
		unknown = append(unknown, op.GetName())
	}
	return unknown, others
}

// concerns reports whether the request may be for the disk that key names.
func (r *requestRecord) concerns(node nodeRef, key volumes.VolumeKey) bool {
	if lastSegment(string(key)) != r.disk.name {
		return false
	}
	for _, candidate := range splitDisk(key).candidates(node) {
		if sameButForProject(candidate, r.disk) {
			return true
		}
	}
	return false
}

var errOtherSpelling = conflict("another change to this disk is under way", nil)

// inTheWay returns the operations that must end before a change can be judged.
//
// The client orders changes that share a key. The errors here are for a disk
// that has two, such as a bare name and a path.
func (n *nodeLedger) inTheWay(node nodeRef, intent volumes.Intent) (operations []string, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, r := range n.requests {
		switch late := lateEffect - time.Since(r.touched); {
		case !r.concerns(node, intent.Volume):
		case r.operation != "":
			operations = append(operations, r.operation)
		case r.owned:
			return nil, errOtherSpelling
		case r.key != intent.Volume && r.action != intent.Action && late > 0:
			return nil, backoff.After(errOtherSpelling, late)
		}
	}
	return operations, nil
}

// hasLost reports whether a request for the disk may start an operation unseen.
func (n *nodeLedger) hasLost(node nodeRef, key volumes.VolumeKey) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, r := range n.requests {
		if r.lost && r.operation == "" && r.concerns(node, key) {
			return true
		}
	}
	return false
}

// claim returns the request for a mutation: the earlier one, with its ID, if its
// outcome is still unknown. The caller must release it.
func (n *nodeLedger) claim(m mutation, key volumes.VolumeKey) (r *requestRecord, reused bool, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	r = n.requests[m.disk]
	if r != nil && r.owned {
		return nil, false, errOtherSpelling
	}
	if reused = r != nil && r.mutation == m; !reused {
		// An ID derived from the disk and the node would replay an old operation.
		r = &requestRecord{mutation: m, id: uuid.NewString(), key: key}
		n.requests[m.disk] = r
	}
	r.owned = true
	return r, reused, nil
}

// sent records a request that was not refused, with its operation if the reply
// came.
func (n *nodeLedger) sent(r *requestRecord, operation string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	r.touched = time.Now()
	if operation == "" {
		r.lost = true
	} else {
		r.operation = operation
	}
}

// release ends a claim. The request stays only if it may yet take effect.
func (n *nodeLedger) release(r *requestRecord) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if r.owned = false; !r.lost && r.operation == "" && n.requests[r.disk] == r {
		delete(n.requests, r.disk)
	}
}

// ended forgets the request whose operation is over.
func (n *nodeLedger) ended(operation string) {
	n.forget(func(r *requestRecord) bool { return r.operation == operation })
}

// fulfilled forgets a lost request whose aim was seen to be met, so that a later,
// equal one gets a new ID.
func (n *nodeLedger) fulfilled(node nodeRef, intent volumes.Intent) {
	n.forget(func(r *requestRecord) bool {
		return !r.owned && r.operation == "" && r.action == intent.Action && r.concerns(node, intent.Volume)
	})
}

func (n *nodeLedger) forget(match func(*requestRecord) bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.requests, func(_ diskRef, r *requestRecord) bool { return match(r) })
}
