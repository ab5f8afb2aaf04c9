package azuredisk

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

const (
	directoryMemory = 10 * time.Minute
	// instanceDigits is the length of the base-36 instance ID that ends the node
	// name of a Uniform VM.
	instanceDigits = 6
)

// directory says which VMs of the node resource group may have a name. It is a
// hint: the read of the VM decides.
type directory struct {
	uniformSets []scaleSet
	// byNodeName and byVMName have the VMs outside Uniform sets.
	byNodeName map[string][]vmRef
	byVMName   map[string]vmRef
}

func (dir *directory) candidates(name string) []vmRef {
	refs := slices.Clone(dir.byNodeName[name])
	for _, set := range dir.uniformSets {
		digits, ok := strings.CutPrefix(name, set.prefix)
		if instance, err := strconv.ParseUint(digits, 36, 63); ok && err == nil && len(digits) == instanceDigits {
			refs = append(refs, vmRef{set.groupRef, set.name, strconv.FormatUint(instance, 10)})
		} else if digits, ok := strings.CutPrefix(name, strings.ToLower(set.name)+"_"); ok && allDigits(digits) {
			refs = append(refs, vmRef{set.groupRef, set.name, digits})
		}
	}
	if ref, ok := dir.byVMName[name]; ok && len(refs) == 0 {
		return []vmRef{ref}
	}
	return refs
}

func (d *Driver) serveDirectories(ctx context.Context, gates []*volumes.Gate) (map[*volumes.Gate]batching.Result[*directory], error) {
	results := map[*volumes.Gate]batching.Result[*directory]{}
	for _, gate := range gates {
		dir, err := session{Driver: d, gate: gate}.readDirectory(ctx)
		results[gate] = batching.Result[*directory]{Value: dir, Err: err}
	}
	return results, nil
}

func (s session) readDirectory(ctx context.Context) (*directory, error) {
	var sets []scaleSet
	var setsErr error
	var listing sync.WaitGroup
	listing.Go(func() { sets, setsErr = s.listScaleSets(ctx, s.nodeGroup) })
	vms, err := s.groupVMs(s.nodeGroup, "").list.all(ctx)
	listing.Wait()
	if err = cmp.Or(setsErr, err); absent(err) {
		// More likely a mistake in the options than the end of every node.
		return nil, backoff.Mark(volumes.NewError(nil, "NodeResourceGroup: "+err.Error(), err), backoff.Blocked)
	} else if err != nil {
		return nil, err
	}
	dir := &directory{
		uniformSets: slices.DeleteFunc(sets, func(set scaleSet) bool { return set.flexible }),
		byNodeName:  map[string][]vmRef{}, byVMName: map[string]vmRef{},
	}
	for _, m := range vms {
		if name := m.nodeName(); m.key != "" && !slices.Contains(dir.byNodeName[name], m.ref) {
			dir.byNodeName[name] = append(dir.byNodeName[name], m.ref)
			dir.byVMName[strings.ToLower(m.ref.name)] = m.ref
		}
	}
	s.directory.put(struct{}{}, dir, directoryMemory)
	return dir, nil
}

// findNames reads the VMs that have the given node names. The directory is read
// again for a name that it does not account for, but not for an instance that has
// left a scale set: that is routine, and its name is not used again.
func (s session) findNames(ctx context.Context, names []string) map[string]sighting {
	found := make(map[string]sighting, len(names))
	if dir, ok := s.directory.get(struct{}{}); ok {
		s.lookUp(ctx, names, found, dir.candidates)
		names = slices.DeleteFunc(slices.Clone(names), func(name string) bool {
			vm := found[name].vm
			return found[name].err != nil || vm != nil && (!vm.gone || vm.ref.uniform() && !vm.setGone)
		})
	}
	if len(names) == 0 {
		return found
	}
	dir, err := s.directories.Do(ctx, s.gate)
	if err != nil {
		for _, name := range names {
			found[name] = sighting{err: err}
		}
		return found
	}
	s.lookUp(ctx, names, found, dir.candidates)

	// A list can lag, so a name that is in none is still looked up directly.
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return len(dir.candidates(name)) > 0 })
	get := func(ctx context.Context, name string) (*machine, error) {
		return s.getVM(ctx, vmRef{groupRef: s.nodeGroup, name: name})
	}
	for _, got := range each(ctx, names, get) {
		if got.Err != nil || !got.Value.gone {
			found[got.Items[0]] = sighting{got.Value, got.Err}
		}
	}
	return found
}

func (s session) lookUp(ctx context.Context, names []string, found map[string]sighting, candidates func(string) []vmRef) {
	refs := convert(names, candidates)
	results := s.readVMs(ctx, slices.Concat(refs...))
	for i, name := range names {
		found[name] = choose(name, refs[i], results)
	}
}

// choose returns the one VM that has the name, or else the only candidate if that
// is gone.
func choose(name string, candidates []vmRef, results vmResults) sighting {
	var match *machine
	for _, ref := range candidates {
		result := results[ref.key()]
		switch vm := result.Value; {
		case result.Err != nil:
			return sighting{err: result.Err}
		case vm.gone && len(candidates) == 1:
			return sighting{vm: vm}
		case vm.gone || !vm.answersTo(name):
		case match != nil:
			text := fmt.Sprintf("VMs %s and %s both have this name; use a resource ID", match.ref.resourceName(), ref.resourceName())
			return sighting{err: volumes.NewError(volumes.ErrInvalidID, text, nil)}
		default:
			match = vm
		}
	}
	return sighting{vm: match}
}

func (m *machine) answersTo(name string) bool {
	return m.nodeName() == name || strings.EqualFold(m.ref.resourceName(), name) || m.computerName == "" && m.ref.uniform()
}

// holder reads a disk's holder, unless seen already has it.
func (s session) holder(ctx context.Context, id string, seen map[string]sighting) sighting {
	found, ok := seen[id]
	if ref, isVM := parseVM(id); !ok && isVM {
		found.vm, found.err = s.getVM(ctx, ref)
		seen[id] = found
	}
	return found
}

// mayBeHeldBy reports whether a disk could belong to a node whose name no VM in
// the node resource group has. Nothing says what a deleted holder was called, so
// any of those counts.
func (s session) mayBeHeldBy(ctx context.Context, name string, d *disk, seen map[string]sighting) (bool, error) {
	for _, id := range value(d).holders {
		switch found := s.holder(ctx, id, seen); {
		case found.err != nil:
			return false, found.err
		case found.vm == nil:
		case found.vm.gone:
			return true, nil
		case found.vm.nodeName() != name:
		case s.nodeGroup.is(found.vm.ref.groupRef):
			return false, transient("the node's VM is not listed yet")
		default:
			text := "the node is outside NodeResourceGroup; use its ID, " + found.vm.ref.id()
			return false, volumes.NewError(volumes.ErrInvalidID, text, nil)
		}
	}
	return false, nil
}
