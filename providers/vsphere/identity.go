package vsphere

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// identities gives each disk one key for all its spellings: the first by which it
// was written to. Telling whether two spellings are one disk takes calls, so they
// are made only when a key meets an identity that may be the same disk. A cluster
// that names all its disks by ID, or all by one form of path, makes none.
type identities struct {
	mu sync.Mutex // makes looking for matches and becoming an identity one step
	// paths has every identity, with its files as far as they are known.
	paths driverkit.Cache[volumes.VolumeKey, []volumes.VolumeKey]
	// byName has identities by the stems of their files, and withoutFiles the IDs
	// whose files are not known.
	byName       driverkit.Cache[string, []volumes.VolumeKey]
	withoutFiles driverkit.Cache[volumes.VolumeKey, bool]
	// datastores are those on which a path is an identity, or is about to be.
	datastores driverkit.Cache[string, bool]
	// aliases has the identity of each key that is not its own.
	aliases driverkit.Cache[volumes.VolumeKey, volumes.VolumeKey]
	// unsettled has the files of the identities that must not expire. It is guarded by mu.
	unsettled map[volumes.NodeKey]filesByIdentity
}

// identify implements [volumes.DriverInfo] Identify.
func (d *Driver) identify(ctx context.Context, gate *volumes.Gate, node volumes.NodeKey, key volumes.VolumeKey) (volumes.VolumeKey, error) {
	key, _ = unpin(key)
	q := identifyState{key: key, ruledOut: map[volumes.VolumeKey]bool{}, searched: map[string]bool{}}
	if isPath(key) {
		q.paths = []volumes.VolumeKey{key}
	}
	var resolvers []*resolver
	for {
		matches, datastores := d.identities.claim(&q)
		if len(matches)+len(datastores) == 0 {
			d.identities.aliases.Delete(key)
			return key, nil
		}
		if resolvers == nil {
			var err error
			if resolvers, err = d.resolversFor(ctx, gate, node); err != nil {
				return "", err
			}
		}
		if !isPath(key) && q.stems == nil {
			if q.stems = stemsIn(ctx, resolvers, key)[key]; q.stems != nil {
				continue // They may spare the search.
			}
		}
		if isPath(key) {
			matches = q.ruleOutByStem(ctx, resolvers, matches)
		}
		for _, r := range resolvers {
			for _, name := range datastores {
				paths, err := r.pathsOn(ctx, key, name)
				if err != nil {
					return "", err
				}
				q.searched[name], q.paths = true, append(q.paths, paths...)
			}
			same, err := d.identities.findSame(ctx, r.conn, &q, matches)
			if err != nil {
				return "", err
			}
			if same != "" {
				d.identities.aliases.Put(key, same, forgetAfter)
				return same, nil
			}
		}
		for _, other := range matches {
			q.ruledOut[other] = true
		}
	}
}

// resolversFor returns a resolver for the node's vCenter, or for each one if the node is
// gone. The client also uses the identity for the key's writes to other nodes.
func (d *Driver) resolversFor(ctx context.Context, gate *volumes.Gate, node volumes.NodeKey) ([]*resolver, error) {
	if len(d.vcenters) == 1 { // Later calls wait only briefly, and finding the node takes several requests.
		c := conn{vcenter: d.vcenters[0], gate: gate}
		return []*resolver{c.newResolver()}, c.ensureClient(ctx)
	}
	at, err := d.placeOf(ctx, gate, node)
	if err != nil {
		return nil, err
	}
	var resolvers []*resolver
	for _, vc := range d.vcenters {
		if at == nil || at.vcenter == vc {
			resolvers = append(resolvers, conn{vcenter: vc, gate: gate}.newResolver())
		}
	}
	return resolvers, nil
}

// identifyState is what one Identify has found out about its key.
type identifyState struct {
	key      volumes.VolumeKey
	paths    []volumes.VolumeKey
	stems    []string // of an ID's files, if they are known
	ruledOut map[volumes.VolumeKey]bool
	searched map[string]bool // datastores
}

// ruleOutByStem returns the matches without the IDs whose files have other names than the path.
func (q *identifyState) ruleOutByStem(ctx context.Context, resolvers []*resolver, matches []volumes.VolumeKey) []volumes.VolumeKey {
	stems, own := stemsIn(ctx, resolvers, slices.DeleteFunc(slices.Clone(matches), isPath)...), stemOf(q.key)
	return slices.DeleteFunc(matches, func(other volumes.VolumeKey) bool {
		q.ruledOut[other] = stems[other] != nil && !slices.Contains(stems[other], own)
		return q.ruledOut[other]
	})
}

// claim returns the identities that may be the key's disk, and the datastores on
// which to look for its files. If there are none, the key is now an identity.
func (x *identities) claim(q *identifyState) (matches []volumes.VolumeKey, datastores []string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.restoreUnsettled()
	if paths, is := x.paths.Get(q.key); is {
		x.put(q.key, paths)
		return nil, nil
	}
	for _, path := range q.paths {
		alike, _ := x.byName.Get(stemOf(path))
		for _, other := range alike {
			theirs, _ := x.paths.Get(other)
			mayBe := func(their volumes.VolumeKey) bool { return their == path || splitPath(their).mayBe(splitPath(path)) }
			bothIDs := !isPath(q.key) && !isPath(other)
			if !bothIDs && slices.ContainsFunc(theirs, mayBe) {
				matches = append(matches, other)
			}
		}
	}
	if isPath(q.key) {
		// From now on each new ID looks itself up, so that a stream of them cannot keep the path waiting.
		x.datastores.Put(splitPath(q.key).datastore, true, forgetAfter)
		for id := range x.withoutFiles.Snapshot() {
			matches = append(matches, id)
		}
	} else if len(q.paths) == 0 && x.mayHavePath(q.stems) {
		for name := range x.datastores.Snapshot() {
			if !q.searched[name] {
				datastores = append(datastores, name)
			}
		}
	}
	matches = slices.DeleteFunc(matches, func(other volumes.VolumeKey) bool { return q.ruledOut[other] })
	if len(matches)+len(datastores) == 0 {
		x.put(q.key, q.paths)
	}
	return matches, datastores
}

// mayHavePath reports whether a path that is an identity may be a file with one of the
// stems. Nil stems are not known.
func (x *identities) mayHavePath(stems []string) bool {
	return stems == nil || slices.ContainsFunc(stems, func(stem string) bool {
		alike, _ := x.byName.Get(stem)
		return slices.ContainsFunc(alike, isPath)
	})
}

func (x *identities) put(key volumes.VolumeKey, paths []volumes.VolumeKey) {
	x.paths.Put(key, paths, forgetAfter)
	switch {
	case isPath(key):
		x.datastores.Put(splitPath(key).datastore, true, forgetAfter)
	case len(paths) == 0:
		x.withoutFiles.Put(key, true, forgetAfter)
	default:
		x.withoutFiles.Delete(key)
	}
	for _, path := range paths {
		x.byName.Update(stemOf(path), forgetAfter, func(keys []volumes.VolumeKey) []volumes.VolumeKey {
			return append(slices.DeleteFunc(keys, func(other volumes.VolumeKey) bool {
				_, live := x.paths.Get(other)
				return other == key || !live
			}), key)
		})
	}
}

// learn records an identity's files, and renews it.
func (x *identities) learn(key volumes.VolumeKey, paths []volumes.VolumeKey) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if _, is := x.paths.Get(key); is && len(paths) > 0 {
		x.put(key, paths)
	}
}

// findSame returns the one of the matches that is the key's disk, or "".
func (x *identities) findSame(ctx context.Context, c conn, q *identifyState, matches []volumes.VolumeKey) (volumes.VolumeKey, error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	results := driverkit.Map(ctx, matches, maxCatalogReads, func(ctx context.Context, other volumes.VolumeKey) (bool, error) {
		same, err := x.isSame(ctx, c.newResolver(), q, other)
		if same || err != nil {
			stop(err)
		}
		return same, err
	})
	if i := slices.IndexFunc(results, func(result batching.Result[bool]) bool { return result.Value }); i >= 0 {
		return matches[i], nil
	}
	for _, result := range results {
		if result.Err != nil {
			return "", cmp.Or(context.Cause(ctx), result.Err) // The first error has cancelled the rest.
		}
	}
	return "", nil
}

func (x *identities) isSame(ctx context.Context, r *resolver, q *identifyState, other volumes.VolumeKey) (bool, error) {
	theirs := []volumes.VolumeKey{other}
	if !isPath(other) {
		var err error
		if theirs, err = r.pathsOn(ctx, other, splitPath(q.key).datastore); err != nil {
			return false, err
		}
	}
	x.learn(other, theirs)
	for _, path := range q.paths {
		for _, their := range theirs {
			if their == path {
				return true, nil
			}
			if asked := splitPath(path); asked.mayBe(splitPath(their)) {
				match, err := r.pick(ctx, asked, []file{newFile(string(their), nil)})
				if match != nil {
					return true, nil
				}
				if err != nil && !isAbsence(err) {
					return false, cannotTellApart(err)
				}
			}
		}
	}
	return false, nil
}

// cannotTellApart fails a write whose disk may be one that is being written to by another
// name. Were the two taken for two disks, their attaches could overlap, and each would
// pass the holder check.
func cannotTellApart(err error) error {
	return volumes.NewError(nil, "cannot tell whether another volume ID in use names the same disk: "+err.Error(), err)
}

// pathsOn returns a First Class Disk's files, if they are on a datastore of that name.
func (r *resolver) pathsOn(ctx context.Context, id volumes.VolumeKey, name string) ([]volumes.VolumeKey, error) {
	seen := r.memory.filesOf(id, forgetAfter)
	if slices.ContainsFunc(seen, func(f file) bool { return f.path.datastore == name }) {
		return keysOf(seen), nil
	}
	named, _, err := r.datastoresNamed(ctx, name)
	for _, ds := range named {
		switch files, err := r.filesOf(ctx, id, ds.ref, false); {
		case len(files) > 0:
			return keysOf(files), nil
		case isRefusal(err) && len(seen) > 0: // A user who may only read has the VMs to go by.
			return keysOf(seen), nil
		case err != nil && !errors.Is(err, errNoCatalog):
			return nil, cannotTellApart(err)
		}
	}
	return nil, err
}
