package vsphere_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	cnssimulator "github.com/vmware/govmomi/cns/simulator"
	"github.com/vmware/govmomi/find"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/session"
	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/internal/simnet"
	"github.com/attachkit/attachkit/providers/vsphere"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// stock is vcsim as govmomi ships it, set up and inspected through govmomi's own
// helpers. It shares nothing with the strict layer.
type stock struct {
	*simnet.Front
	t      testing.TB
	model  *simulator.Model
	admin  *vim25.Client
	dc     *object.Datacenter
	folder *object.Folder
	pool   *object.ResourcePool
	vms    map[volumes.NodeID]*object.VirtualMachine
}

const stockDatastore = "LocalDS_0"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func await(task *object.Task, err error) error {
	if err != nil {
		return err
	}
	return task.Wait(context.Background())
}

func newStock(t testing.TB, roundTrip time.Duration) *stock {
	ctx := context.Background()
	s := &stock{t: t, model: simulator.VPX(), vms: map[volumes.NodeID]*object.VirtualMachine{}}
	s.model.Machine, s.model.Cluster, s.model.Portgroup = 0, 0, 0
	check(t, s.model.Create())
	t.Cleanup(s.model.Remove)
	s.model.Service.RegisterSDK(s.model.Map())
	s.model.Service.RegisterSDK(cnssimulator.New())
	s.model.Service.ServeMux.HandleFunc("/sdk/vsanServiceVersions.xml", s.model.Service.ServiceVersionsVsan)
	s.model.Service.Listen = &url.URL{Scheme: "https", Host: "vcsim.test"}
	s.Front = simnet.New(&stockBackend{vcsim: s.model.Service.ServeMux}, roundTrip)

	s.admin = must(vim25.NewClient(ctx, s.model.Service))
	finder := find.NewFinder(s.admin)
	s.dc = must(finder.DefaultDatacenter(ctx))
	s.folder = must(s.dc.Folders(ctx)).VmFolder
	s.pool = must(finder.SetDatacenter(s.dc).DefaultResourcePool(ctx))
	check(t, object.NewFileManager(s.admin).MakeDirectory(ctx, "["+stockDatastore+"] kubevols", s.dc, true))
	return s
}

type stockBackend struct {
	vcsim  http.Handler
	writes atomic.Int64
}

// ServeHTTP keeps reconfigures from ending at one instant: vcsim has a data race
// between those of two VMs on one datastore.
func (b *stockBackend) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body := must(io.ReadAll(r.Body))
	if r.Body = io.NopCloser(bytes.NewReader(body)); b.Inspect(r, body).Write {
		time.Sleep(time.Duration(b.writes.Add(1)) * time.Microsecond)
	}
	b.vcsim.ServeHTTP(w, r)
}

var soapMethod = regexp.MustCompile(`<Body><(\w+)`)

func (*stockBackend) Inspect(_ *http.Request, body []byte) volumestest.Request {
	request := volumestest.Request{Write: bytes.Contains(body, []byte("<ReconfigVM_Task"))}
	if match := soapMethod.FindSubmatch(body); match != nil {
		request.Op = string(match[1])
	}
	return request
}

func (*stockBackend) Refuse(w http.ResponseWriter, _ *http.Request, fault volumestest.Fault) {
	statuses := map[volumestest.FaultKind]int{volumestest.Throttle: http.StatusServiceUnavailable, volumestest.Deny: http.StatusForbidden}
	w.WriteHeader(cmp.Or(statuses[fault.Kind], http.StatusBadGateway))
}

// connect logs in as a user's program would, over transport if it is not nil.
func connect(address string, transport http.RoundTripper) vsphere.VCenter {
	ctx := context.Background()
	soapClient := soap.NewClient(must(url.Parse(address+"/sdk")), true)
	if transport != nil {
		soapClient.Transport = transport
	}
	client := must(vim25.NewClient(ctx, soapClient))
	login := func(ctx context.Context) error {
		return session.NewManager(client).Login(ctx, url.UserPassword("user", "pass"))
	}
	must(0, login(ctx))
	return vsphere.VCenter{Client: client, Login: login}
}

// serve puts a simulator behind a loopback socket.
func serve(t testing.TB, handler http.Handler) string {
	server := httptest.NewTLSServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func (s *stock) NewDriver() (volumes.Driver, error) {
	return vsphere.New([]vsphere.VCenter{connect("https://vcsim.test", s.Front)}, nil)
}

func (s *stock) AddNode(name string) volumes.NodeID {
	ctx := context.Background()
	var devices object.VirtualDeviceList
	controller := must(devices.CreateSCSIController("pvscsi"))
	devices = append(devices, controller)
	boot := devices.CreateDisk(controller.(types.BaseVirtualController), types.ManagedObjectReference{}, fmt.Sprintf("[%s] %s/boot.vmdk", stockDatastore, name))
	boot.CapacityInKB = 1024
	spec := types.VirtualMachineConfigSpec{
		Name: name, GuestId: "otherGuest", Files: &types.VirtualMachineFileInfo{VmPathName: "[" + stockDatastore + "]"},
		DeviceChange: must(append(devices, boot).ConfigSpec(types.VirtualDeviceConfigSpecOperationAdd)),
	}
	info := must(must(s.folder.CreateVM(ctx, spec, s.pool, nil)).WaitForResult(ctx))
	vm := object.NewVirtualMachine(s.admin, info.Result.(types.ManagedObjectReference))
	check(s.t, await(vm.PowerOn(ctx)))
	id := volumes.NodeID(s.config(vm).Uuid)
	s.vms[id] = vm
	return id
}

func (s *stock) config(vm *object.VirtualMachine) *types.VirtualMachineConfigInfo {
	var content mo.VirtualMachine
	check(s.t, vm.Properties(context.Background(), vm.Reference(), []string{"config.uuid", "config.hardware.device"}, &content))
	return content.Config
}

func (s *stock) devices(node volumes.NodeID) object.VirtualDeviceList {
	return s.config(s.vms[node]).Hardware.Device
}

func backingOf(device types.BaseVirtualDevice) *types.VirtualDiskFlatVer2BackingInfo {
	return device.GetVirtualDevice().Backing.(*types.VirtualDiskFlatVer2BackingInfo)
}

func (s *stock) disks(node volumes.NodeID) object.VirtualDeviceList {
	return s.devices(node).SelectByType((*types.VirtualDisk)(nil))
}

func (s *stock) diskOf(node volumes.NodeID, volume volumes.VolumeID) types.BaseVirtualDevice {
	for _, disk := range s.disks(node) {
		if backingOf(disk).FileName == string(volume) {
			return disk
		}
	}
	return nil
}

func (s *stock) AddVolume(name string) volumes.VolumeID {
	path := fmt.Sprintf("[%s] kubevols/%s.vmdk", stockDatastore, name)
	spec := &types.FileBackedVirtualDiskSpec{CapacityKb: 1024, VirtualDiskSpec: types.VirtualDiskSpec{DiskType: "thin", AdapterType: "lsiLogic"}}
	check(s.t, await(object.NewVirtualDiskManager(s.admin).CreateVirtualDisk(context.Background(), path, s.dc, spec)))
	return volumes.VolumeID(path)
}

func (s *stock) StopNode(node volumes.NodeID) error {
	return await(s.vms[node].PowerOff(context.Background()))
}

// DeleteNode unregisters the VM, since destroying it would delete its volumes.
func (s *stock) DeleteNode(node volumes.NodeID) error {
	vm := s.vms[node]
	_ = s.StopNode(node) // It may be off already.
	delete(s.vms, node)
	return vm.Unregister(context.Background())
}

func (s *stock) DeleteVolume(volume volumes.VolumeID) error {
	for node := range s.vms {
		check(s.t, s.Detach(node, volume))
	}
	return await(object.NewVirtualDiskManager(s.admin).DeleteVirtualDisk(context.Background(), string(volume), s.dc))
}

func (s *stock) Attach(node volumes.NodeID, volume volumes.VolumeID) error {
	return s.attachAs(node, volume, nil)
}

func (s *stock) attachAs(node volumes.NodeID, volume volumes.VolumeID, id *types.ID) error {
	devices := s.devices(node)
	disk := devices.CreateDisk(must(devices.FindSCSIController("")), types.ManagedObjectReference{}, string(volume))
	disk.VDiskId = id
	return s.vms[node].AddDevice(context.Background(), disk)
}

func (s *stock) Detach(node volumes.NodeID, volume volumes.VolumeID) error {
	if disk := s.diskOf(node, volume); disk != nil {
		return s.vms[node].RemoveDevice(context.Background(), true, disk)
	}
	return nil
}

func (s *stock) Holders(volume volumes.VolumeID) (map[volumes.NodeID]string, bool) {
	holders := map[volumes.NodeID]string{}
	for node := range s.vms {
		if disk := s.diskOf(node, volume); disk != nil {
			holders[node] = strings.ToLower(strings.ReplaceAll(backingOf(disk).Uuid, "-", ""))
		}
	}
	_, err := object.NewVirtualDiskManager(s.admin).QueryVirtualDiskUuid(context.Background(), string(volume), s.dc)
	return holders, err == nil
}
