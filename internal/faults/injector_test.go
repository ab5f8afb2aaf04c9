package faults

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// operationFault is what goes wrong with a write that the cloud has accepted.
type operationFault struct {
	delay time.Duration // on top of the usual time
	fails bool
}

// injector decides the faults of requests and operations. Each is drawn from the
// seed, what it is for, and how many like it came before.
type injector struct {
	run  *run
	sick volumes.NodeID

	mu       sync.Mutex
	active   bool
	attempts map[string]int
	stuck    int
	// over is when every fault so far will have played out.
	over moment
}

func (in *injector) setActive(active bool) (over moment) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.active = active
	return in.over
}

func (in *injector) dice(key string) dice {
	in.attempts[key]++
	return newDice(in.run.seed, fmt.Sprint(key, in.attempts[key]))
}

func (in *injector) requestFault(req volumestest.Request) volumestest.Fault {
	r := in.run
	fault := in.drawRequestFault(req)
	r.truth.sample()
	if fault.Delay > 0 {
		time.AfterFunc(fault.Delay, r.truth.sample)
	}
	r.record(func() { r.requests = append(r.requests, request{req, fault, r.now()}) })
	if name := faultNames[fault.Kind]; name != "" {
		r.count(name)
	} else if fault.Delay > 0 {
		r.count("slow request")
	}
	return fault
}

func (in *injector) drawRequestFault(req volumestest.Request) (fault volumestest.Fault) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if !in.active {
		return fault
	}
	r, d := in.run, in.dice(req.Op+string(req.Node))
	// Writes are few, and their unclear outcomes matter most.
	weight := 1.0
	if req.Write {
		weight = 3
	}
	switch {
	case r.weather == sickNode && req.Node == in.sick:
		fault.Kind = pick(d, volumestest.NoFault, volumestest.NoFault, volumestest.Unavailable, volumestest.Deny)
		fault.Delay = pick(d, 0, 0, 2*time.Minute)
	case d.chance(r.throttle):
		fault.Kind, fault.RetryAfter = volumestest.Throttle, pick(d, 0, time.Second, 3*time.Second, 20*time.Second)
	case d.chance(r.unavailable):
		fault.Kind = volumestest.Unavailable
	case d.chance(r.deny):
		fault.Kind = volumestest.Deny
	case d.chance(r.loseReply * weight):
		fault.Kind = volumestest.LoseReply
	case req.Write && d.chance(r.serveLate*weight):
		fault.Kind, fault.Delay = volumestest.ServeLate, d.between(500*time.Millisecond, maxLate)
	case d.chance(r.slow):
		fault.Delay = d.between(200*time.Millisecond, 90*time.Second)
	}
	in.over = max(in.over, r.now()+fault.Delay)
	return fault
}

// operationFault may be called under the simulator's lock.
func (in *injector) operationFault(node volumes.NodeID) (fault operationFault) {
	r := in.run
	in.mu.Lock()
	defer in.mu.Unlock()
	switch d := in.dice("operation" + string(node)); {
	case !in.active:
	case in.stuck < maxStuck && (d.chance(r.stuck) || r.weather == sickNode && node == in.sick):
		in.stuck++
		fault.delay = d.between(20*time.Second, 2*time.Minute)
		in.over = max(in.over, r.now()) + fault.delay
		r.count("stuck operation")
	case d.chance(r.failedOperation):
		fault.fails = true
		r.count("failed operation")
	}
	if fault != (operationFault{}) {
		r.notef("    operation on %s: %+v", node, fault)
	}
	task := cloudOperation{node, r.now(), r.now() + r.operationTime + fault.delay}
	r.record(func() { r.accepted = append(r.accepted, task) })
	time.AfterFunc(r.operationTime+fault.delay+1, r.truth.sample)
	return fault
}

// disturb calls act at random moments until ctx ends.
func (r *run) disturb(ctx context.Context, name string, times int, act func(dice)) {
	d := newDice(r.seed, name)
	for range times {
		if backoff.Sleep(ctx, d.between(time.Second, 12*time.Second)) != nil {
			return
		}
		r.count(name)
		act(d)
	}
}

// writeFromOutside moves a volume as another controller, or a person, would.
func (r *run) writeFromOutside(d dice) {
	volume := pick(d, pick(d, r.contended...), pick(d, r.contended...), r.bystanders[nodeCount])
	node := r.node(d.IntN(nodeCount))
	r.truth.interfere(func() {
		if holder := r.truth.holder(volume); holder != "" {
			r.notef("outside: detach %s from %s: %v", volume, holder, r.world.Detach(holder, volume))
		} else {
			r.notef("outside: attach %s to %s: %v", volume, node, r.world.Attach(node, volume))
		}
	})
}

func (r *run) upsetNode(d dice) {
	node := r.node(d.IntN(nodeCount))
	r.truth.interfere(func() {
		relisted := r.world.upset(d, node)
		if relisted {
			r.truth.relisted[node] = append(r.truth.relisted[node], r.now())
		}
		r.notef("outside: upset %s (relisted: %v)", node, relisted)
	})
}

// churnNode stops a node, or deletes it and makes another of the same name.
func (r *run) churnNode(d dice) {
	i := d.IntN(nodeCount)
	old := r.node(i)
	if d.chance(0.25) {
		r.notef("outside: stop %s", old)
		r.truth.interfere(func() {
			r.must(r.world.StopNode(old))
			r.truth.stopped[old] = true
		})
		return
	}
	r.count("node deleted")
	r.notef("outside: delete %s", old)
	r.truth.interfere(func() {
		r.must(r.world.DeleteNode(old))
		lives := r.truth.lives[old]
		lives[len(lives)-1].to = r.now()
	})
	time.Sleep(d.between(10*time.Millisecond, 15*time.Second))
	r.truth.interfere(func() {
		created := r.addNode(i)
		r.notef("outside: create %s", created)
		r.state.Lock()
		defer r.state.Unlock()
		if r.nodes[i] = created; created != old {
			r.retired = append(r.retired, old)
		}
	})
}

func (r *run) node(i int) volumes.NodeID {
	r.state.Lock()
	defer r.state.Unlock()
	return r.nodes[i]
}
