package vspheresim

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/vmware/govmomi/fault"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// withVM gives test one VM, as govmomi's own helpers see it.
func withVM(t *testing.T, opts Options, test func(*testing.T, *Sim, *object.VirtualMachine)) {
	synctest.Test(t, func(t *testing.T) {
		s := New(opts)
		defer s.Close()
		client, _, err := s.Connect()
		found := must(object.NewSearchIndex(must(client, err)).FindByUuid(t.Context(), nil, string(s.AddNode("n")), true, nil))
		test(t, s, found.(*object.VirtualMachine))
	})
}

func addAt(file string, controller, unit int32) *types.VirtualDeviceConfigSpec {
	backing := &types.VirtualDiskFlatVer2BackingInfo{DiskMode: "persistent"}
	backing.FileName = "[ds1] kubevols/" + file + ".vmdk"
	disk := &types.VirtualDisk{VirtualDevice: types.VirtualDevice{Key: -1 - unit, ControllerKey: controller, UnitNumber: &unit, Backing: backing}}
	return &types.VirtualDeviceConfigSpec{Operation: "add", Device: disk}
}

func TestReconfigureIsStrict(t *testing.T) {
	type changes = []types.BaseVirtualDeviceConfigSpec
	creating := addAt("a", 1000, 1)
	creating.FileOperation = "create"
	removal := func(key int32) changes {
		return changes{&types.VirtualDeviceConfigSpec{Operation: "remove", Device: &types.VirtualDisk{VirtualDevice: types.VirtualDevice{Key: key}}}}
	}
	invalid := &types.InvalidDeviceSpec{}
	for name, test := range map[string]struct {
		changes   changes
		version   string
		want      types.BaseMethodFault
		violation bool
	}{
		"Good":              {changes{addAt("a", 1000, 1)}, "0", nil, false},
		"StaleVersion":      {changes{addAt("a", 1000, 1)}, "7", &types.ConcurrentAccess{}, false},
		"MissingFile":       {changes{addAt("a", 1000, 1), addAt("b", 1000, 2)}, "0", &types.FileNotFound{}, false},
		"FileOperation":     {changes{creating}, "0", invalid, true},
		"ControllersUnit":   {changes{addAt("a", 1000, 7)}, "0", invalid, true},
		"UnitOutOfRange":    {changes{addAt("a", 1000, 99)}, "0", invalid, true},
		"TakenSlot":         {changes{addAt("a", 1000, 0)}, "0", invalid, true},
		"UnknownController": {changes{addAt("a", 1001, 1)}, "0", invalid, true},
		"SameDiskTwice":     {changes{addAt("a", 1000, 1), addAt("a", 1000, 2)}, "0", invalid, true},
		"BootDisk":          {removal(2000), "0", invalid, true},
		"UnknownKey":        {removal(2005), "0", &types.DeviceNotFound{}, true},
	} {
		t.Run(name, func(t *testing.T) {
			withVM(t, Options{OperationTime: time.Second}, func(t *testing.T, s *Sim, vm *object.VirtualMachine) {
				volume, start := s.AddVolume("a"), time.Now()
				spec := types.VirtualMachineConfigSpec{ChangeVersion: test.version, DeviceChange: test.changes}
				err := must(vm.Reconfigure(t.Context(), spec)).Wait(t.Context())
				if (err == nil) != (test.want == nil) || err != nil && !fault.Is(err, test.want) || time.Since(start) != time.Second {
					t.Errorf("got error %v after %v, want %T", err, time.Since(start), test.want)
				}
				if holders, _ := s.Holders(volume); (len(holders) == 1) != (err == nil) || (len(s.Violations()) > 0) != test.violation {
					t.Errorf("holders %v, violations %q", holders, s.Violations())
				}
			})
		})
	}
}

func TestCollectorVersions(t *testing.T) {
	withVM(t, Options{}, func(t *testing.T, s *Sim, vm *object.VirtualMachine) {
		client, ctx := vm.Client(), t.Context()
		collector := client.ServiceContent.PropertyCollector
		must(methods.CreateFilter(ctx, client, &types.CreateFilter{This: collector, Spec: types.PropertyFilterSpec{
			ObjectSet: []types.ObjectSpec{{Obj: vm.Reference()}},
			PropSet:   []types.PropertySpec{{Type: "VirtualMachine", PathSet: []string{"name", "runtime.powerState"}}},
		}}))
		request := &types.WaitForUpdatesEx{This: collector, Options: &types.WaitOptions{MaxWaitSeconds: new(int32(0))}}
		wait := func() *types.UpdateSet { return must(methods.WaitForUpdatesEx(ctx, client, request)).Returnval }

		if request.Version = wait().Version; wait() != nil {
			t.Error("an update with no change")
		}
		must(0, s.StopNode(s.nodeAt(vm.Reference())))
		for range 2 { // The second time is a replay.
			if changes := wait().FilterSet[0].ObjectSet[0].ChangeSet; len(changes) != 1 || changes[0].Name != "runtime.powerState" {
				t.Errorf("changes: %v", changes)
			}
		}
		request.Version = "unheard of"
		if _, err := methods.WaitForUpdatesEx(ctx, client, request); !fault.Is(err, &types.InvalidCollectorVersion{}) {
			t.Errorf("an unknown version gave %v", err)
		}
	})
}

func TestQuotaIsSharedWithANeighbour(t *testing.T) {
	withVM(t, Options{CallsPerSecond: 5}, func(t *testing.T, s *Sim, vm *object.VirtualMachine) {
		s.UseQuota(5)
		if _, err := vm.ObjectName(t.Context()); err == nil || s.Traffic().Throttled != 1 {
			t.Errorf("a call over the quota gave %v", err)
		}
		time.Sleep(time.Second)
		if name := must(vm.ObjectName(t.Context())); name != "n" {
			t.Errorf("the VM is named %q", name)
		}
	})
}

func BenchmarkNew(b *testing.B) {
	for b.Loop() {
		s := New(Options{FewDevices: true})
		for _, name := range []string{"a", "b", "c"} {
			must(0, s.Attach(s.AddNode(name), s.AddVolume(name)))
		}
		must(s.NewDriver())
		s.Close()
	}
}
