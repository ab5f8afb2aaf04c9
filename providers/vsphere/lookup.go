package vsphere

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// maxSearches is the most nodes to search for one by one. A search costs up
	// to five small calls; a scan costs three, one as large as the inventory.
	maxSearches = 2
	// slowVCenterWait is how long nodes that were found wait for the other vCenters.
	// It is many round trips, and leaves most of a sidecar's default timeout of 15 s.
	slowVCenterWait = 5 * time.Second

	propSummaryUUID = "summary.config.uuid"
)

// An inaccessible VM has no config, but its summary may still name it.
var identityProperties = types.PropertySpec{Type: vmType, PathSet: []string{propUUID, propInstanceUUID, propTemplate, propSummaryUUID, propPower}}

// vmIdentity is a VM and its UUIDs, which are empty if they could not be read.
type vmIdentity struct {
	vcenter            *vcenter
	vm                 ref
	uuid, instanceUUID string
	template, running  bool
}

func (vc *vcenter) identityOf(content types.ObjectContent) vmIdentity {
	return vmIdentity{
		vcenter: vc, vm: content.Obj, template: property[bool](content, propTemplate),
		running:      powerOf(content) == types.VirtualMachinePowerStatePoweredOn,
		uuid:         strings.ToLower(cmp.Or(property[string](content, propUUID), property[string](content, propSummaryUUID))),
		instanceUUID: strings.ToLower(property[string](content, propInstanceUUID)),
	}
}

// candidates indexes the VMs that could be nodes.
type candidates struct{ byUUID, byInstanceUUID map[string][]vmIdentity }

func newCandidates(identities []vmIdentity) candidates {
	c := candidates{map[string][]vmIdentity{}, map[string][]vmIdentity{}}
	add := func(index map[string][]vmIdentity, uuid string, id vmIdentity) {
		same := func(other vmIdentity) bool { return other.vcenter == id.vcenter && other.vm == id.vm }
		if uuid != "" && !id.template && !slices.ContainsFunc(index[uuid], same) {
			index[uuid] = append(index[uuid], id)
		}
	}
	for _, id := range identities {
		add(c.byUUID, id.uuid, id)
		add(c.byInstanceUUID, id.instanceUUID, id)
	}
	return c
}

// match tries a key as a BIOS UUID, as one with its bytes swapped, and as an
// instance UUID.
func (c candidates) match(key volumes.NodeKey) []vmIdentity {
	if found := c.byUUID[string(key)]; len(found) > 0 {
		return found
	}
	if found := c.byUUID[swapBytes(string(key))]; len(found) > 0 {
		return found
	}
	return c.byInstanceUUID[string(key)]
}

// lookups has an answer for each node. With no place and no error, the node is gone.
type lookups = map[volumes.NodeKey]batching.Result[*place]

func ambiguous(count int) error {
	return driverkit.Errorf(backoff.Blocked, "the UUID is ambiguous: %d VMs have it; name the node by its instance UUID", count)
}

// lookup asks every vCenter for the nodes.
func (d *Driver) lookup(ctx context.Context, gate *volumes.Gate, keys []volumes.NodeKey) lookups {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	var grace *time.Timer
	var startGrace sync.Once

	identities, errs := make([][]vmIdentity, len(d.vcenters)), make([]error, len(d.vcenters))
	d.eachVCenter(ctx, gate, func(i int, c conn) {
		identities[i], errs[i] = c.identify(ctx, keys)
		if len(d.vcenters) == 1 {
			return
		}
		here := newCandidates(identities[i])
		if slices.ContainsFunc(keys, func(key volumes.NodeKey) bool { return len(here.match(key)) > 0 }) {
			startGrace.Do(func() { grace = time.AfterFunc(slowVCenterWait, giveUp) })
		}
		errs[i] = c.named(errs[i])
	})
	if grace != nil {
		grace.Stop()
	}

	all, unanswered := newCandidates(slices.Concat(identities...)), cmp.Or(errs...)
	results := make(lookups, len(keys))
	for _, key := range keys {
		var result batching.Result[*place]
		matches := all.match(key)
		// A VM that is off may be a replica, or a placeholder, of one on a silent vCenter.
		mayBeReplica := unanswered != nil && len(d.vcenters) > 1 && len(matches) == 1 && !matches[0].running
		switch {
		case len(matches) > 1:
			result.Err = ambiguous(len(matches))
		case len(matches) == 0, mayBeReplica:
			// The node is gone only if every vCenter has answered, and so there is no error.
			result.Err = unanswered
		default:
			id := matches[0]
			at := place{vcenter: id.vcenter, vm: id.vm, key: key}
			if isUUID(id.uuid) && len(all.byUUID[id.uuid]) == 1 {
				at.key = volumes.NodeKey(id.uuid)
			}
			result.Value = d.nodes.add(key, at)
		}
		results[key] = result
	}
	return results
}

// named says which vCenter an error is from.
func (vc *vcenter) named(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		// The context was the driver's, and must not pass for the caller's.
		return driverkit.Errorf(backoff.Transient, "vCenter %s: no answer in time", vc.name)
	}
	return volumes.NewError(nil, "vCenter "+vc.name+": "+err.Error(), err)
}

// identify returns at least the VMs that match the keys, and those that share
// their BIOS UUIDs. With an error, it returns those of only some of the keys.
func (c conn) identify(ctx context.Context, keys []volumes.NodeKey) ([]vmIdentity, error) {
	if err := c.ensureClient(ctx); err != nil {
		return nil, err
	}
	var identities []vmIdentity
	if len(keys) > maxSearches {
		var err error
		if identities, err = c.scan(ctx, c.client().ServiceContent.RootFolder); err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(identities, func(id vmIdentity) bool { return id.uuid == "" }) {
			return identities, nil
		}
		// A VM that hides its UUID may be a missing node. The search index knows.
		scanned := newCandidates(identities)
		keys = slices.DeleteFunc(slices.Clone(keys), func(key volumes.NodeKey) bool { return len(scanned.match(key)) > 0 })
	}
	for _, key := range keys {
		more, err := c.search(ctx, string(key))
		if err != nil {
			return identities, err
		}
		identities = append(identities, more...)
	}
	return identities, nil
}

func (c conn) search(ctx context.Context, uuid string) ([]vmIdentity, error) {
	for _, spelling := range []string{uuid, swapBytes(uuid)} {
		if found, err := c.searchIndex(ctx, spelling, false); err != nil || len(found) > 0 {
			return found, err
		}
	}
	found, err := c.searchIndex(ctx, uuid, true)
	if err != nil || len(found) != 1 || found[0].uuid == "" {
		return found, err
	}
	// The BIOS UUID is the node's key only if no other VM has it.
	twins, err := c.searchIndex(ctx, found[0].uuid, false)
	if err != nil {
		return nil, err
	}
	return append(found, twins...), nil
}

func (c conn) searchIndex(ctx context.Context, uuid string, instance bool) ([]vmIdentity, error) {
	request := &types.FindAllByUuid{This: *c.client().ServiceContent.SearchIndex, Uuid: uuid, VmSearch: true, InstanceUuid: &instance}
	response, err := invokeInSession(ctx, c, "FindAllByUuid", methods.FindAllByUuid, request)
	if err != nil {
		return nil, err
	}
	vms := response.Returnval
	contents, err := c.retrieve(ctx, objectSpecs(vms), identityProperties)
	if err != nil {
		return nil, err
	}
	if len(contents) < len(vms) {
		// It may have been registered anew between the two calls.
		return nil, driverkit.Errorf(backoff.Transient, "a VM with this UUID was removed during the search")
	}
	var found []vmIdentity
	for _, content := range contents {
		id := c.identityOf(content)
		if instance {
			id.instanceUUID = uuid
		} else {
			id.uuid = uuid
		}
		if !id.template {
			found = append(found, id)
		}
	}
	return found, nil
}

// scan identifies every VM in a container.
func (c conn) scan(ctx context.Context, container ref) ([]vmIdentity, error) {
	var contents []types.ObjectContent
	err := c.withSession(ctx, func() error {
		request := &types.CreateContainerView{This: *c.client().ServiceContent.ViewManager, Container: container, Type: []string{vmType}, Recursive: true}
		view, err := invoke(ctx, c, "CreateContainerView", methods.CreateContainerView, request)
		if err != nil {
			return err
		}
		defer c.discard(leftover{object: view.Returnval})
		// A view that died with its session, or an empty reply, must not pass for a view
		// with no VM in it. So the read is not tolerant, and has the view itself in it.
		contents, err = c.retrievePages(ctx, types.PropertyFilterSpec{
			ObjectSet: []types.ObjectSpec{{Obj: view.Returnval, SelectSet: []types.BaseSelectionSpec{traverse("ContainerView", "view")}}},
			PropSet:   []types.PropertySpec{identityProperties, {Type: "ContainerView", PathSet: []string{"container"}}},
		})
		if err == nil && len(contents) == 0 {
			return classify("reading the inventory", errEmptyReply)
		}
		contents = slices.DeleteFunc(contents, func(content types.ObjectContent) bool { return content.Obj.Type != vmType })
		return err
	})
	if err != nil {
		return nil, err
	}
	_ = c.cleanUp(ctx) // What is left is tried again later.
	identities := make([]vmIdentity, len(contents))
	for i, content := range contents {
		identities[i] = c.identityOf(content)
	}
	return identities, nil
}
