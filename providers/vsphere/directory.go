package vsphere

import (
	"context"
	"sync"

	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

// place is where a node was found. Every read checks that it is still there.
type place struct {
	vcenter *vcenter
	vm      ref
	key     volumes.NodeKey // canonical
}

// directory remembers the nodes that were found. It never remembers that one was not.
type directory struct {
	mu     sync.Mutex
	places expiring[volumes.NodeKey, *place]
}

func (d *directory) find(key volumes.NodeKey) *place {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.places.get(key)
}

func (d *directory) add(key volumes.NodeKey, at *place) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.places.put(key, at)
	d.places.put(at.key, at)
}

func (d *directory) forget(key volumes.NodeKey, at *place) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, key := range []volumes.NodeKey{key, at.key} {
		if d.places.get(key) == at {
			delete(d.places.entries, key)
		}
	}
	at.vcenter.memory.forget(at.vm)
}

// on returns the known nodes of one vCenter.
func (d *directory) on(vc *vcenter) []ref {
	d.mu.Lock()
	defer d.mu.Unlock()
	var vms []ref
	for key, entry := range d.places.entries {
		if at := entry.value; at.vcenter == vc && at.key == key {
			vms = append(vms, at.vm)
		}
	}
	return vms
}

type locateRequest struct {
	gate *volumes.Gate
	node volumes.NodeKey
}

// Locate implements [volumes.Driver]. A node's group is its vCenter.
func (d *Driver) Locate(ctx context.Context, gate *volumes.Gate, node volumes.NodeKey) (volumes.Location, error) {
	at := d.nodes.find(node)
	if at == nil {
		var err error
		if at, err = d.locator.Do(ctx, locateRequest{gate, node}); at == nil {
			return volumes.Location{}, err
		}
	}
	return volumes.Location{Key: at.key, Group: at.vcenter.name}, nil
}

// locateAll looks up together the nodes that a bulk write names.
func (d *Driver) locateAll(ctx context.Context, requests []locateRequest) (map[locateRequest]batching.Result[*place], error) {
	byGate := map[*volumes.Gate][]volumes.NodeKey{}
	for _, request := range requests {
		byGate[request.gate] = append(byGate[request.gate], request.node)
	}
	results := make(map[locateRequest]batching.Result[*place], len(requests))
	for gate, keys := range byGate {
		for i, found := range d.lookup(ctx, gate, keys, false) {
			results[locateRequest{gate, keys[i]}] = batching.Result[*place]{Value: found.place, Err: found.err}
		}
	}
	return results, nil
}
