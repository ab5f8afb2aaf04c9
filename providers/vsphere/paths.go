package vsphere

import (
	"context"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// storageTTL is how long datastores and folder links are believed.
const storageTTL = 10 * time.Minute

// storage is what is known of a vCenter's datastores.
type storage struct {
	// lock is held during a lookup, so that concurrent callers share it.
	lock chan struct{}

	mu         sync.Mutex
	datastores dated[[]datastore]
	links      expiring[folderName, dated[string]]
}

// dated is an answer, and when it was asked for.
type dated[T any] struct {
	value  T
	sentAt uint64 // on the vCenter's clock
	expiry time.Time
}

func (d dated[T]) valid() bool { return time.Now().Before(d.expiry) }

type datastore struct {
	ref, datacenter ref
	name, url       string
	// linksFolders is true of vSAN and vVol.
	linksFolders bool
}

type folderName struct {
	datastore ref
	name      string
}

// resolver matches paths to disks for one read. It makes each lookup at most
// once, and is not for concurrent use.
type resolver struct {
	conn
	// since is after the read: an answer asked for later is as fresh as it.
	since    uint64
	failures map[folderName]error // the zero name is the list of datastores
}

func (c conn) newResolver() *resolver {
	return &resolver{conn: c, since: c.clock.Add(1), failures: map[folderName]error{}}
}

// find returns the index of the disk that key names, or -1, and the disk's own
// name that it matched. Only a file of the same name in a folder that may be the
// same costs a lookup.
func (r *resolver) find(ctx context.Context, d *devices, key volumes.VolumeKey) (int, volumes.VolumeKey, error) {
	if i, named := d.names[key]; named {
		return i, key, nil
	}
	if !isPath(key) {
		return -1, "", nil
	}
	var twins []file
	asked := splitPath(key)
	for i := range d.disks {
		for _, files := range [...][]file{d.disks[i].files, d.disks[i].former} {
			for _, f := range files {
				if asked.mayBe(f.path) {
					twins = append(twins, f)
				}
			}
		}
	}
	match, err := r.pick(ctx, asked, twins)
	if match == nil {
		return -1, "", err
	}
	return d.names[match.key], match.key, nil
}

// pick returns the one of the files that the path links to, if any. A folder
// that is made again gets a new UUID, so only a fresh link rules a file out.
func (r *resolver) pick(ctx context.Context, asked diskPath, twins []file) (*file, error) {
	for _, fresh := range []bool{false, true} {
		for i, f := range twins {
			friendly, object := asked.folder, f.path.folder
			if isObjectName(friendly) {
				friendly, object = object, friendly
			}
			target, err := r.link(ctx, f, friendly, fresh)
			if err != nil {
				return nil, volumes.NewError(nil, "cannot resolve folder "+friendly+": "+err.Error(), err)
			}
			if target == object {
				return &twins[i], nil
			}
		}
	}
	return nil, nil
}

// link returns the real name of a top-level folder on f's datastore.
func (r *resolver) link(ctx context.Context, f file, folder string, fresh bool) (string, error) {
	holdsFile := func(ds datastore) bool {
		return ds.ref == f.datastore || f.datastore == ref{} && ds.name == f.path.datastore
	}
	all, err := r.datastores(ctx, func(all []datastore) bool { return slices.ContainsFunc(all, holdsFile) })
	if err != nil {
		return "", err
	}
	i := slices.IndexFunc(all, holdsFile)
	if i < 0 {
		return "", problem(backoff.Blocked, "datastore %s is not visible to this user", f.path.datastore)
	}
	if !all[i].linksFolders {
		return folder, nil
	}
	name := folderName{all[i].ref, folder}
	return cached(ctx, r, name,
		func() dated[string] { return r.storage.links.get(name) },
		func(link dated[string]) { r.storage.links.put(name, link) },
		func(string) bool { return !fresh },
		func() (string, error) { return r.convert(ctx, all[i], folder) })
}

// datastores returns all that the vCenter has, from memory if those are enough.
func (r *resolver) datastores(ctx context.Context, enough func([]datastore) bool) ([]datastore, error) {
	return cached(ctx, r, folderName{},
		func() dated[[]datastore] { return r.storage.datastores },
		func(all dated[[]datastore]) { r.storage.datastores = all },
		enough,
		func() ([]datastore, error) { return r.readDatastores(ctx) })
}

// cached returns the stored answer if it is good enough or as fresh as the
// resolver's read, and otherwise fetches one. load and store run under storage.mu.
func cached[T any](
	ctx context.Context, r *resolver, name folderName,
	load func() dated[T], store func(dated[T]), enough func(T) bool, fetch func() (T, error),
) (T, error) {
	usable := func() (T, bool) {
		r.storage.mu.Lock()
		defer r.storage.mu.Unlock()
		known := load()
		return known.value, known.sentAt > r.since || known.valid() && enough(known.value)
	}
	value, ok := usable()
	if ok {
		return value, nil
	}
	if err := r.failures[name]; err != nil {
		return value, err
	}
	release, err := acquire(ctx, r.storage.lock)
	if err != nil {
		return value, err
	}
	defer release()
	if value, ok = usable(); ok {
		return value, nil
	}
	sentAt := r.clock.Add(1)
	if value, err = fetch(); err != nil {
		r.failures[name] = err
		return value, err
	}
	r.storage.mu.Lock()
	defer r.storage.mu.Unlock()
	store(dated[T]{value, sentAt, time.Now().Add(storageTTL)})
	return value, nil
}

func (c conn) readDatastores(ctx context.Context) ([]datastore, error) {
	const (
		propURL      = "summary.url"
		propKind     = "summary.type"
		propTopLevel = "capability.topLevelDirectoryCreateSupported"
	)
	descend := traverse("Folder", "childEntity", &types.SelectionSpec{Name: "descend"}, traverse("Datacenter", "datastore"))
	descend.Name = "descend"
	contents, err := c.retrieve(ctx,
		[]types.ObjectSpec{{Obj: c.client.ServiceContent.RootFolder, SelectSet: []types.BaseSelectionSpec{descend}}},
		// The root's name shows whether there is a session.
		types.PropertySpec{Type: "Folder", PathSet: []string{propName}},
		types.PropertySpec{Type: "Datacenter", PathSet: []string{"datastore"}},
		types.PropertySpec{Type: "Datastore", PathSet: []string{propName, propURL, propKind, propTopLevel}})
	if err != nil {
		return nil, err
	}
	datacenters := map[ref]ref{}
	for _, content := range contents {
		for _, ds := range property[types.ArrayOfManagedObjectReference](content, "datastore").ManagedObjectReference {
			datacenters[ds] = content.Obj
		}
	}
	var all []datastore
	for _, content := range contents {
		if content.Obj.Type == "Datastore" && len(content.MissingSet) == 0 {
			kind := strings.ToLower(property[string](content, propKind))
			all = append(all, datastore{
				ref: content.Obj, datacenter: datacenters[content.Obj],
				name: property[string](content, propName), url: property[string](content, propURL),
				linksFolders: kind == "vsan" || kind == "vvol" || !property[bool](content, propTopLevel),
			})
		}
	}
	return all, nil
}

// convert asks vCenter which object a friendly folder links to.
func (c conn) convert(ctx context.Context, ds datastore, folder string) (object string, err error) {
	manager := c.client.ServiceContent.DatastoreNamespaceManager
	if manager == nil {
		return "", problem(backoff.Permanent, "the server has no datastore namespace manager")
	}
	err = c.withSession(ctx, func() error {
		request := &types.ConvertNamespacePathToUuidPath{This: *manager, Datacenter: &ds.datacenter, NamespaceUrl: ds.url + folder}
		response, err := invoke(ctx, c, "ConvertNamespacePathToUuidPath", methods.ConvertNamespacePathToUuidPath, request)
		if err == nil {
			object = path.Base(response.Returnval)
		}
		return err
	})
	if hasFault[*types.NoPermission](err) || hasFault[*types.MethodNotFound](err) || hasFault[*types.NotSupported](err) {
		if object := c.probeFolder(ctx, ds, folder); object != "" {
			return object, nil
		}
	}
	if err == nil && object != folder && !isObjectName(object) {
		return "", problem(backoff.Transient, "vCenter named no object for it")
	}
	return object, err
}

// probeFolder learns a folder's object from the fault for a file that is not in
// it, which takes other privileges than convert. It returns "" if that fails.
func (c conn) probeFolder(ctx context.Context, ds datastore, folder string) string {
	manager := c.client.ServiceContent.VirtualDiskManager
	if manager == nil {
		return ""
	}
	name := "[" + ds.name + "] " + folder + "/attachkit-no-such-disk" + diskSuffix
	request := &types.QueryVirtualDiskUuid{This: *manager, Name: name, Datacenter: &ds.datacenter}
	_, err := invoke(ctx, c, "QueryVirtualDiskUuid", methods.QueryVirtualDiskUuid, request)
	if missing, ok := faultAs[*types.FileNotFound](err); ok && isPath(volumes.VolumeKey(missing.File)) {
		if reported := splitPath(volumes.VolumeKey(missing.File)); isObjectName(reported.folder) {
			return reported.folder
		}
	}
	return ""
}
