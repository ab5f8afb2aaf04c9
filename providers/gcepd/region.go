package gcepd

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/attachkit/attachkit/backoff"
)

// regionPatience bounds a write's wait for room, and so the age of the read that
// it was planned from.
const regionPatience = time.Minute

var errRegionFull = backoff.Mark(errors.New("the region has as many operations under way as its quota allows"), backoff.Throttled)

// regionRoom keeps this driver's operations within each region's quota of
// concurrent ones. A write beyond that is refused, and still costs a share of
// the minute's writes.
type regionRoom struct {
	size int

	mu      sync.Mutex
	regions map[string]*region // only those with users
}

type region struct {
	users  int
	places chan struct{}
}

func (n nodeRef) group() string { return n.project + "/" + n.region() }

// enter waits for a place in the node's region. Waiters are served in order.
func (r *regionRoom) enter(ctx context.Context, node nodeRef) (leave func(), err error) {
	name := node.group()
	r.mu.Lock()
	in := r.regions[name]
	if in == nil {
		in = &region{places: make(chan struct{}, r.size)}
		r.regions[name] = in
	}
	in.users++
	r.mu.Unlock()

	forget := func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if in.users--; in.users == 0 {
			delete(r.regions, name)
		}
	}
	select {
	case in.places <- struct{}{}:
		return func() { <-in.places; forget() }, nil
	case <-time.After(regionPatience):
		err = errRegionFull
	case <-ctx.Done():
		err = ctx.Err()
	}
	forget()
	return nil, err
}

// busy reports whether more operations are under way than one VM can account for.
func (r *regionRoom) busy(node nodeRef) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	in := r.regions[node.group()]
	return in != nil && len(in.places) > queueDepth
}
