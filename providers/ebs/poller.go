package ebs

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/attachkit/attachkit/volumes"
)

// sides says which of EC2's two views of an attachment to read.
type sides int

const (
	instanceSide sides = iota
	volumeSide
	bothSides
	// volumeSideConfirmed reads the instance's side too, afterwards, if the volume's
	// side does not show the volume on the node.
	volumeSideConfirmed
)

// sighting is a read of one volume and one node. A side that was not asked for,
// or did not list its object, is nil.
type sighting struct {
	sent     time.Time
	instance *instance
	volume   *volume
	err      error
}

// look is a request for one sighting.
type look struct {
	node, volume string
	sides        sides
	// due is when the read is wanted. A poll is sent sooner if it can ride along.
	due time.Time
	// poll marks the follow-up of a write, and young one whose write is recent.
	poll, young bool

	reply chan sighting
	round *round // once it is sent; guarded by poller.mu
}

// round is one shared read.
type round struct {
	looks   []*look
	sent    time.Time
	waiting int
	cancel  context.CancelFunc
}

// poller does the reading for all of one client's writes, in shared rounds.
//
// A lone write is read exactly when it asks. As writes multiply, each call costs
// the poller time before its next round, up to maxCallCost, so that its rate is
// bounded whatever the load. A burst is let through on credit.
type poller struct {
	driver  *Driver
	gate    *volumes.Gate
	users   int // guarded by driver.mu
	running sync.WaitGroup

	mu           sync.Mutex
	queue        map[*look]bool
	timer        *time.Timer
	wakeAt       time.Time // zero if the timer is not set
	rounds       int       // in flight
	latest       *round    // nil once it has ended
	paidUntil    time.Time
	queuedWrites int
}

const (
	callCostPerWrite = 50 * time.Millisecond
	maxCallCost      = 900 * time.Millisecond
	callCredit       = 8 * time.Second
	// With this many writes waiting for their quota, a new one loses nothing by
	// waiting for the next paced round.
	longWriteQueue = 10
	// A round waits for the one in flight, so that looks gather, but not for long.
	overlapAfter = time.Second
	maxRounds    = 8
)

func (d *Driver) joinPoller(gate *volumes.Gate) *poller {
	d.mu.Lock()
	defer d.mu.Unlock()
	p := d.pollers[gate]
	if p == nil {
		p = &poller{driver: d, gate: gate, queue: map[*look]bool{}}
		d.pollers[gate] = p
	}
	p.users++
	return p
}

// leavePoller waits, if it is the last user's, for the cancelled rounds to end.
func (d *Driver) leavePoller(p *poller) {
	d.mu.Lock()
	p.users--
	last := p.users == 0
	if last {
		delete(d.pollers, p.gate)
	}
	d.mu.Unlock()
	if last {
		p.mu.Lock()
		if p.timer != nil {
			p.timer.Stop()
		}
		p.mu.Unlock()
		p.running.Wait()
	}
}

// read answers a look from requests sent after it was called.
func (p *poller) read(ctx context.Context, l *look) sighting {
	l.reply = make(chan sighting, 1)
	p.mu.Lock()
	p.queue[l] = true
	p.wakeBy(p.earliest(l))
	p.mu.Unlock()

	select {
	case s := <-l.reply:
		return s
	case <-ctx.Done():
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.queue, l)
	if r := l.round; r != nil {
		if r.waiting--; r.waiting == 0 {
			r.cancel()
		}
	}
	return sighting{err: ctx.Err()}
}

// countWrite tracks the writes that are in the gate.
func (p *poller) countWrite(delta int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.queuedWrites += delta
}

// earliest is when a look may start a round.
func (p *poller) earliest(l *look) time.Time {
	at := l.due
	if paced := p.paidUntil.Add(-callCredit); (l.poll || p.queuedWrites >= longWriteQueue) && paced.After(at) {
		at = paced
	}
	if p.latest != nil && p.latest.sent.Add(overlapAfter).After(at) {
		at = p.latest.sent.Add(overlapAfter)
	}
	return at
}

func (p *poller) wakeBy(at time.Time) {
	if !p.wakeAt.IsZero() && !at.Before(p.wakeAt) {
		return
	}
	p.wakeAt = at
	if p.timer != nil {
		p.timer.Reset(time.Until(at))
		return
	}
	p.timer = time.AfterFunc(time.Until(at), func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.wakeAt = time.Time{}
		p.dispatch()
	})
}

// dispatch starts a round if one is due, and sets the timer for the next.
func (p *poller) dispatch() {
	if p.rounds >= maxRounds {
		return // The end of a round dispatches again.
	}
	now := time.Now()
	if looks, load := p.take(now); len(looks) > 0 {
		ctx, cancel := context.WithCancel(context.Background())
		r := &round{looks: looks, sent: now, waiting: len(looks), cancel: cancel}
		for _, l := range looks {
			l.round = r
			delete(p.queue, l)
		}
		p.rounds++
		p.latest = r
		p.running.Go(func() { p.run(ctx, r, min(time.Duration(max(load-1, 0))*callCostPerWrite, maxCallCost)) })
	}
	for l := range p.queue {
		p.wakeBy(p.earliest(l))
	}
}

// take chooses a round's looks, and counts the writes that want quick answers.
func (p *poller) take(now time.Time) (looks []*look, load int) {
	var early []*look
	due, polling := false, 0
	load = p.queuedWrites
	for l := range p.queue {
		if l.young {
			load++
		}
		switch ready := !p.earliest(l).After(now); {
		case !l.poll && !l.due.After(now.Add(gatherWindow)):
			looks, due = append(looks, l), due || ready
		case l.poll && ready:
			looks, due = append(looks, l), true
			polling++
		case l.poll:
			early = append(early, l)
		}
	}
	if !due {
		return nil, 0
	}
	// Polls that are not due ride along, as far as that adds no call.
	slices.SortFunc(early, func(a, b *look) int { return a.due.Compare(b.due) })
	room := (maxFilterValues - polling%maxFilterValues) % maxFilterValues
	return append(looks, early[:min(room, len(early))]...), load
}

func (p *poller) run(ctx context.Context, r *round, callCost time.Duration) {
	defer r.cancel()
	sightings, calls := p.sight(ctx, r.looks)

	p.mu.Lock()
	defer p.mu.Unlock()
	p.rounds--
	if p.latest == r {
		p.latest = nil
	}
	if p.paidUntil.Before(r.sent) {
		p.paidUntil = r.sent
	}
	if slices.ContainsFunc(r.looks, func(l *look) bool { return l.poll }) {
		p.paidUntil = p.paidUntil.Add(time.Duration(calls) * callCost)
	}
	for n, l := range r.looks {
		sightings[n].sent = r.sent
		l.reply <- sightings[n]
	}
	p.dispatch()
}

// sight makes a round's reads, and says how many of the two sides it read.
func (p *poller) sight(ctx context.Context, looks []*look) (sightings []sighting, calls int) {
	volumeIDs, confirming := map[string]bool{}, false
	for _, l := range looks {
		if l.sides != instanceSide {
			volumeIDs[l.volume] = true
		}
		confirming = confirming || l.sides == volumeSideConfirmed
	}
	var found map[string]*volume
	var failed map[string]error
	var reading sync.WaitGroup
	reading.Go(func() {
		found, failed = p.driver.readVolumes(ctx, p.gate, byVolume, slices.Sorted(maps.Keys(volumeIDs)))
	})
	if confirming {
		reading.Wait()
	}
	wantsInstance := func(l *look) bool {
		if l.sides == volumeSideConfirmed {
			return failed[l.volume] == nil && found[l.volume].attachmentTo(l.node) == nil
		}
		return l.sides != volumeSide
	}
	nodes := map[string]bool{}
	for _, l := range looks {
		if wantsInstance(l) {
			nodes[l.node] = true
		}
	}
	instances, unread := p.driver.readInstances(ctx, p.gate, slices.Sorted(maps.Keys(nodes)))
	reading.Wait()

	sightings = make([]sighting, len(looks))
	for n, l := range looks {
		s := &sightings[n]
		if l.sides != instanceSide {
			s.volume, s.err = found[l.volume], failed[l.volume]
		}
		if s.err == nil && wantsInstance(l) {
			s.instance, s.err = instances[l.node], unread[l.node]
		}
	}
	return sightings, min(len(volumeIDs), 1) + min(len(nodes), 1)
}
