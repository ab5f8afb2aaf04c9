package vsphere

import (
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	vmType           = "VirtualMachine"
	propName         = "name"
	propUUID         = "config.uuid"
	propInstanceUUID = "config.instanceUuid"
	propTemplate     = "config.template"
	propHardware     = "config.version"
	propVersion      = "config.changeVersion"
	propDevices      = "config.hardware.device"
	propConnection   = "runtime.connectionState"
	propPower        = "runtime.powerState"
)

var machineProperties = types.PropertySpec{Type: vmType, PathSet: []string{
	propName, propUUID, propInstanceUUID, propTemplate, propHardware, propVersion, propDevices, propConnection, propPower,
}}

// machine is a VM as it was read. It is not changed once it is shared.
type machine struct {
	ref                      ref
	name, uuid, instanceUUID string
	template                 bool
	hardware                 int
	version                  string
	connection               types.VirtualMachineConnectionState
	power                    types.VirtualMachinePowerState
	devices                  *devices // nil if the read had none
	fault                    error    // why a property was withheld
}

func newMachine(content types.ObjectContent) *machine {
	m := &machine{ref: content.Obj}
	for _, p := range content.PropSet {
		m.set(p.Name, p.Val)
	}
	if len(content.MissingSet) > 0 {
		m.fault = classify("reading the VM", faultError(&content.MissingSet[0].Fault))
	}
	return m
}

// set assigns a whole property; a nil value unsets it. It reports false for any
// other name.
func (m *machine) set(name string, value types.AnyType) bool {
	text, _ := value.(string)
	switch name {
	case propName:
		m.name = text
	case propUUID:
		m.uuid = strings.ToLower(text)
	case propInstanceUUID:
		m.instanceUUID = strings.ToLower(text)
	case propTemplate:
		m.template, _ = value.(bool)
	case propHardware:
		m.hardware, _ = strconv.Atoi(strings.TrimPrefix(text, "vmx-"))
	case propVersion:
		m.version = text
	case propConnection:
		m.connection = enum[types.VirtualMachineConnectionState](value)
	case propPower:
		m.power = enum[types.VirtualMachinePowerState](value)
	case propDevices:
		m.devices = nil
		if list, ok := value.(types.ArrayOfVirtualDevice); ok {
			m.devices = newDevices(list.VirtualDevice)
		}
	default:
		return false
	}
	return true
}

// enum reads a value that was sent under its own type or as a string.
func enum[T ~string](value types.AnyType) T {
	if text, ok := value.(string); ok {
		return T(text)
	}
	typed, _ := value.(T)
	return typed
}

// is reports whether the VM may still be the node that it was found as. One that
// shows no UUID is taken to be, and then reports its own error.
func (m *machine) is(key volumes.NodeKey) bool {
	return !m.template && (m.uuid == "" || m.uuid == string(key) || m.instanceUUID == string(key))
}

// err says why the VM's devices cannot be trusted, or is nil.
func (m *machine) err() error {
	if m.fault != nil {
		return m.fault
	}
	switch m.connection {
	case types.VirtualMachineConnectionStateConnected:
	case types.VirtualMachineConnectionStateDisconnected:
		return problem(backoff.Transient, "the VM's host is disconnected, and the VM may still be writing")
	case types.VirtualMachineConnectionStateOrphaned, types.VirtualMachineConnectionStateInvalid:
		return problem(backoff.Blocked, "the VM is %s, and needs an operator", m.connection)
	case "":
		return problem(backoff.Transient, "vCenter gave no connection state for the VM")
	default:
		return problem(backoff.Transient, "the VM is %s", m.connection)
	}
	if m.devices == nil {
		return problem(backoff.Transient, "vCenter gave no device list for the VM")
	}
	return nil
}

func (m *machine) state() volumes.NodeState {
	switch m.power {
	case types.VirtualMachinePowerStatePoweredOn:
		return volumes.NodeRunning
	case types.VirtualMachinePowerStatePoweredOff:
		return volumes.NodeStopped
	case types.VirtualMachinePowerStateSuspended:
		return volumes.NodeChanging
	default:
		return volumes.NodeUnknown
	}
}

// forgetAfter is how long the driver keeps what nobody has used.
const forgetAfter = 6 * time.Hour

// expiring is a map that forgets unused entries as it is used. Its owner locks it.
type expiring[K comparable, V any] struct {
	entries map[K]*expiringEntry[V]
	swept   time.Time
}

type expiringEntry[V any] struct {
	value V
	used  time.Time
}

func (e *expiring[K, V]) get(key K) (value V) {
	if entry := e.entries[key]; entry != nil {
		entry.used = time.Now()
		return entry.value
	}
	return value
}

func (e *expiring[K, V]) put(key K, value V) {
	now := time.Now()
	if e.entries == nil || now.Sub(e.swept) > forgetAfter/8 {
		kept := map[K]*expiringEntry[V]{} // A new map, since one never shrinks.
		for key, entry := range e.entries {
			if now.Sub(entry.used) < forgetAfter {
				kept[key] = entry
			}
		}
		e.entries, e.swept = kept, now
	}
	e.entries[key] = &expiringEntry[V]{value, now}
}

// memory is the last good read of each VM. It answers no verify: it follows
// disks that move, and spares the holder check a read of VMs that did not change.
type memory struct {
	mu       sync.Mutex
	machines expiring[ref, remembered]
}

type remembered struct {
	machine *machine
	sentAt  uint64 // on the vCenter's clock
}

// remember returns m with the former paths of its disks that have moved.
func (mem *memory) remember(m *machine, sentAt uint64) *machine {
	if m.devices == nil || m.fault != nil {
		return m
	}
	mem.mu.Lock()
	defer mem.mu.Unlock()
	last := mem.machines.get(m.ref)
	if last.machine != nil && last.machine.devices != m.devices {
		moved := *m
		moved.devices = m.devices.after(last.machine.devices)
		m = &moved
	}
	if sentAt >= last.sentAt && last.machine != m {
		mem.machines.put(m.ref, remembered{m, sentAt})
	}
	return m
}

func (mem *memory) recall(vm ref) *machine {
	mem.mu.Lock()
	defer mem.mu.Unlock()
	return mem.machines.get(vm).machine
}

func (mem *memory) forget(vm ref) {
	mem.mu.Lock()
	defer mem.mu.Unlock()
	delete(mem.machines.entries, vm)
}
