package inspect

import (
	"context"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/internal/sim/azuresim"
	"github.com/attachkit/attachkit/internal/sim/ebssim"
	"github.com/attachkit/attachkit/internal/sim/gcesim"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

var probers = map[string]prober{"ebs": ebsInspector{}, "azuredisk": azureInspector{}, "gcepd": &gceInspector{}, "vsphere": vsphereInspector{}}

// unobservable are the checks that say "not checked" everywhere, and why.
var unobservable = map[string][]string{
	"ebs":       {"permission:kms:CreateGrant", "late-requests", "start", "optimizing"},
	"azuredisk": {"force-overtakes", "force-withdrawn", "zonal-on-regional", "scale-set-writes"},
	"gcepd":     {"queue-depth", "force-leaves-entry", "series-tables", "quotas", "error-texts"},
}

var canHibernate = edit{when: "DescribeInstances", from: "<stateReason>", to: "<hibernationOptions><configured>true</configured></hibernationOptions>$0"}

func unreadableDisk(uuid string) func(*world) {
	return func(w *world) {
		w.must(w.vsphere.EditConfig(w.Nodes[1].Node, func(config *types.VirtualMachineConfigInfo) {
			for _, device := range config.Hardware.Device {
				if disk, ok := device.(*types.VirtualDisk); ok && strings.Contains(backingOf(disk).FileName, "data-5") {
					disk.CapacityInBytes, disk.CapacityInKB = 0, 0
					disk.Backing.(*types.VirtualDiskFlatVer2BackingInfo).Uuid = uuid
				}
			}
		}))
	}
}

func inaccessible(w *world) {
	w.must(w.vsphere.SetConnection(w.Simulator.AddNode("node-9"), types.VirtualMachineConnectionStateInaccessible))
}

// agreeing are clouds that behave as assumed. Between them, they let every check pass.
var agreeing = map[string][]setting{
	"ebs":       {{edits: []edit{canHibernate}}},
	"azuredisk": {{}, {azure: azuresim.Options{Kind: azuresim.Flexible, LocationReplies: true}}},
	"gcepd":     {{}},
	"vsphere": {
		{},
		{vsphere: vspheresim.Options{CNS: true, QueueCNSTasks: true}},
		{vsphere: vspheresim.Options{CNS: true, QueueCNSTasks: true, APIVersion: "9.1.0.0"}},
		{readOnly: true, arrange: unreadableDisk("")},
		{readOnly: true, arrange: inaccessible},
	},
}

func TestEveryCheckPassesOnACloudThatAgrees(t *testing.T) {
	for provider, settings := range agreeing {
		t.Run(provider, func(t *testing.T) {
			passed := map[string]bool{}
			for i, s := range settings {
				for id, f := range runChecks(t, provider, s) {
					passed[id] = passed[id] || f.Status == Pass
					// A node that is out of order rightly fails the listing.
					if f.Status == Fail && (id != "list" || !s.readOnly) {
						t.Errorf("setting %d: %+v", i, f)
					}
					if id == "attach" && !s.readOnly && f.Seconds < operationTime.Seconds() {
						t.Errorf("setting %d: an attach took %v s", i, f.Seconds)
					}
				}
			}
			for id, ever := range passed {
				if ever == slices.Contains(unobservable[provider], id) {
					t.Errorf("%s: passed = %v", id, ever)
				}
			}
		})
	}
}

func reading(s setting) setting {
	s.readOnly = true
	return s
}

func edited(when, from, to string) setting {
	return setting{edits: []edit{{when: when, from: from, to: to}}}
}

// failingWrites refuses the writes from the nth on.
func failingWrites(n int64) setting {
	return setting{arrange: func(w *world) {
		var writes atomic.Int64
		w.Simulator.SetFaults(func(r volumestest.Request) (fault volumestest.Fault) {
			if r.Write && writes.Add(1) >= n {
				fault.Kind = volumestest.Deny
			}
			return fault
		})
	}}
}

// meddling has another writer undo each change to the scratch volume, just after the
// client has seen it and before it verifies.
func meddling(attach bool) setting {
	return setting{arrange: func(w *world) {
		node, volume := w.Nodes[0].Node, w.Free[0]
		w.scratch.Volumes = w.Free[:1]
		w.afterOperation = func(attached bool) {
			if attached && attach {
				w.must(w.Simulator.Detach(node, volume))
			} else if !attached && !attach && w.operations == 3 { // After the first detach and the attach.
				w.must(w.Simulator.Attach(node, volume))
			}
		}
	}}
}

// disagreeing has, for each check, a cloud on which it must fail.
func disagreeing(provider string) map[string]setting {
	settings := map[string]setting{
		"list":            denying(""),
		"scratch":         {arrange: func(w *world) { w.scratch.Volumes = w.Nodes[1].Volumes[:1] }},
		"attach":          failingWrites(1),
		"verify-attached": meddling(true),
		"verify-detached": meddling(false),
		"detach":          failingWrites(2),
		"clean-up":        failingWrites(2),
	}
	switch provider {
	case "ebs":
		rejecting := func(action string, err *ebssim.Error) setting {
			return setting{readOnly: true, ebs: ebssim.Options{Reject: func(op ebssim.Operation) *ebssim.Error {
				if op.Action == action || action == "" {
					return err
				}
				return nil
			}}}
		}
		for _, action := range []string{
			"DescribeInstances", "DescribeVolumes", "DescribeInstanceTypes", "DescribeVolumeStatus", "DescribeVolumesModifications",
			"DescribeVolumeAttribute", "AttachVolume", "DetachVolume",
		} {
			settings["permission:ec2:"+action] = denying(action)
		}
		maps.Copy(settings, map[string]setting{
			// The driver sends EC2 even a detach that has nothing to do, so only attaches are refused.
			"attach": {ebs: ebssim.Options{Reject: rejecting("AttachVolume", &ebssim.Error{Status: 403, Code: "UnauthorizedOperation"}).ebs.Reject}},

			"credentials":       rejecting("", &ebssim.Error{Status: 401, Code: "AuthFailure"}),
			"bulk-reads":        reading(edited(`InstanceId\.1=[^&]*&Version`, "/dev/xvdb", "/dev/xvdc")),
			"holders":           reading(edited("DescribeVolumes", "<instanceId>i-0", "<instanceId>i-1")),
			"gone":              reading(edited(`=i-[0-9a-f]{8}&`, "(?s).*", "")),
			"managed-resources": {readOnly: true, ebs: ebssim.Options{NoManagedResources: true}},
			"hibernation":       {readOnly: true, edits: []edit{canHibernate, {from: "Client.UserInitiatedShutdown", to: "Server.ScheduledStop"}}},
			"read-lag": {arrange: func(w *world) {
				time.Sleep(time.Minute)
				w.ebs.Configure(func(o *ebssim.Options) { o.Lag = func(string) time.Duration { return 8 * time.Second } })
			}},
			"device-name-guard": {edits: []edit{{when: "DetachVolume", from: "&Device=[^&]*", request: true}}},
			"twin-names":        {ebs: ebssim.Options{NameHidden: func(device string) bool { return device == "/dev/xvdp" }}},
		})
	case "azuredisk":
		for _, action := range azureActions {
			if !action.elsewhere {
				settings[permissionID(action.name)] = setting{readOnly: true, azure: azuresim.Options{NotAction: strings.ToUpper(action.name)}}
			}
		}
		maps.Copy(settings, map[string]setting{
			"credentials": {readOnly: true, arrange: func(w *world) {
				w.azure.SetRefusals(func(string) *azuresim.Error { return &azuresim.Error{Status: 401, Code: "InvalidAuthenticationToken"} })
			}},
			"bulk-reads":                reading(edited(`(?i)virtualMachines/1\?`, `"lun":1`, `"lun":7`)),
			"holders":                   reading(edited("/disks/", `"managedBy":"[^"]*",`, "")),
			"gone":                      reading(edited(`/9\d{6}\?`, `"code":"NotFound"`, `"code":"NoRegisteredProviderFound"`)),
			permissionID(azureListAll):  {readOnly: true, azure: azuresim.Options{GroupRightsOnly: true}},
			permissionID(azureSizes):    denying(azuresim.OpListSizes),
			permissionID(azureAllDisks): denying(azuresim.OpListAllDisks),
			"uniform-action":            {azure: azuresim.Options{Action: azuresim.ActionUnsupported}},
			"several-disks":             {azure: azuresim.Options{MaxDisksPerAction: 1}},
			"updating":                  edited(`(?i)GET \S*virtualMachines/0\?`, `"provisioningState":"Updating"`, `"provisioningState":"Succeeded"`),
		})
	case "gcepd":
		for _, method := range []string{
			"instances.get", "instances.attachDisk", "instances.detachDisk", "disks.get", "disks.use", "disks.useReadOnly", "disks.list",
			"zoneOperations.get", "zoneOperations.list", "machineTypes.get",
		} {
			settings["permission:compute."+method] = setting{readOnly: true, arrange: func(w *world) { w.gce.SetDenied(method, true) }}
		}
		maps.Copy(settings, map[string]setting{
			"credentials":                       {readOnly: true, edits: []edit{{status: 401}}},
			"bulk-reads":                        reading(edited(`instances/node-2\?`, `"status":"RUNNING"`, `"status":"SUSPENDED"`)),
			"holders":                           reading(edited("/disks/", `"users"`, `"licenses"`)),
			"gone":                              reading(edited("instances/attachctl-", "(?s).*", "Not found")),
			"permission:compute.instances.list": denying("instances.aggregatedList"),
			"permission:" + gcesim.ActAs:        {arrange: func(w *world) { w.gce.SetDenied(gcesim.ActAs, true) }},
			"name-filter":                       {readOnly: true, gce: gcesim.Options{RefuseFilter: true}},
			"status-filter":                     {gce: gcesim.Options{IgnoreFilter: true}},
			"newest-first":                      edited("orderBy", `"insertTime":"2`, `"insertTime":"x`),
			"operation-types":                   {gce: gcesim.Options{PrefixedTypes: true}},
			"listed-at-once":                    edited(`operations\?.*DONE`, "(?s).+", "{}"),
			"request-id":                        {edits: []edit{{when: "attachDisk", from: "requestId=[^&]*", request: true}}},
			"wait-holds":                        {gce: gcesim.Options{WaitHold: -1}},
			"shows-at-end":                      {gce: gcesim.Options{EarlyEffect: true}},
			"parallel":                          {gce: gcesim.Options{Parallelism: 1}},
		})
	case "vsphere":
		for _, p := range vspherePrivileges {
			settings[permissionID(p.name+" on "+p.on)] = setting{readOnly: true, vsphere: vspheresim.Options{MissingPrivilege: p.name}}
		}
		faulting := func(op string, fault types.BaseMethodFault) func(*world) {
			return func(w *world) {
				w.vsphere.SetCallFaults(func(called string) types.BaseMethodFault {
					if called == op || op == "" {
						return fault
					}
					return nil
				})
			}
		}
		cns := vspheresim.Options{CNS: true}
		maps.Copy(settings, map[string]setting{
			"attach":          {arrange: faulting("ReconfigVM_Task", &types.NoPermission{})},
			"credentials":     {readOnly: true, arrange: faulting("", &types.NotAuthenticated{})},
			"bulk-reads":      reading(edited("WaitForUpdatesEx", "poweredOff", "poweredOn")),
			"gone":            denying("FindAllByUuid"),
			"version":         {readOnly: true, vsphere: vspheresim.Options{APIVersion: "6.7.1"}},
			"inaccessible-vm": {readOnly: true, vsphere: vspheresim.Options{HideIdentity: true}, arrange: inaccessible},
			"unreadable-disk": {readOnly: true, arrange: unreadableDisk("6000C290-0000-0000-0000-000000000000")},
			"control-flags":   {vsphere: vspheresim.Options{CNS: true, FlagsInUse: true}},
			"cns-queue":       {vsphere: cns},
			"cns-after-reconfigure": {vsphere: cns, arrange: func(w *world) {
				w.vsphere.SetFaults(func(r volumestest.Request) volumestest.Fault {
					if r.Op == "ReconfigVM_Task" {
						w.must(w.vsphere.SetTracked(w.Free[0], false))
					}
					return volumestest.Fault{}
				})
			}},
			"cns-batch": {vsphere: vspheresim.Options{CNS: true, APIVersion: "9.1.0.0"}, edits: []edit{
				{when: "CnsAttachVolume", from: `(?s)(<attachSpecs.*</attachSpecs><attachSpecs.*VirtualMachine">)`, to: "${1}other-", request: true},
			}},
		})
	}
	return settings
}

func TestEveryCheckFailsOnACloudThatDisagrees(t *testing.T) {
	for provider, prober := range probers {
		settings := disagreeing(provider)
		for _, c := range allChecks(prober) {
			s, ok := settings[c.id]
			elsewhere := provider == "azuredisk" && (strings.Contains(c.id, "Network") || strings.Contains(c.id, "Encryption"))
			if elsewhere {
				s, ok = setting{readOnly: true, azure: azuresim.Options{NotAction: strings.TrimPrefix(c.id, "permission:")}}, true
			}
			if ok == slices.Contains(unobservable[provider], c.id) {
				t.Errorf("%s: %s has a cloud that disagrees = %v", provider, c.id, ok)
			}
			if !ok {
				continue
			}
			t.Run(provider+"/"+c.id, func(t *testing.T) {
				want := Fail
				if elsewhere { // It may be granted on another group.
					want = NotChecked
				}
				if f := runChecks(t, provider, s)[c.id]; f.Status != want {
					t.Errorf("got %+v", f)
				}
			})
		}
	}
}

func TestChecksCoverWhatTheDocsListAsUnconfirmed(t *testing.T) {
	section := regexp.MustCompile(`(?s)\n## Unconfirmed\n.*?\n\|-[^\n]*\n(.*?)\n(?:\n|$)`)
	for provider, prober := range probers {
		page, err := os.ReadFile("../../../../docs/" + provider + ".md")
		table := section.FindSubmatch(page)
		if table == nil {
			t.Fatalf("docs/%s.md has no table of what is unconfirmed: %v", provider, err)
		}
		rows := strings.Split(string(table[1]), "\n")
		for _, row := range rows {
			if !slices.ContainsFunc(prober.checks(), func(c check) bool { return c.row != "" && strings.Contains(row, c.row) }) {
				t.Errorf("%s has no check for %s", provider, row)
			}
		}
		for _, c := range prober.checks() {
			if !strings.Contains(string(table[1]), c.row) {
				t.Errorf("docs/%s.md has no row with %q", provider, c.row)
			}
		}
	}
}

func TestAnInterruptedCheckCleansUp(t *testing.T) {
	for provider := range probers {
		for _, nth := range []int64{1, 2, 4} {
			findings := runChecks(t, provider, setting{arrange: func(w *world) {
				var interrupt context.CancelFunc
				w.ctx, interrupt = context.WithCancel(w.ctx)
				w.Cleanup(interrupt)
				var writes atomic.Int64
				w.scratch.Volumes = w.Free[:1]
				w.Simulator.SetFaults(func(r volumestest.Request) volumestest.Fault {
					if r.Write && writes.Add(1) == nth {
						time.AfterFunc(time.Second, interrupt)
					}
					return volumestest.Fault{}
				})
			}})
			if findings["clean-up"].Status != Pass || nth == 1 && findings["attach"].Status != NotChecked {
				t.Errorf("%s, interrupted after write %d: %+v, %+v", provider, nth, findings["clean-up"], findings["attach"])
			}
			for _, f := range findings {
				if f.Status == Fail {
					t.Errorf("%s, interrupted after write %d: %+v", provider, nth, f)
				}
			}
		}
	}
}

func TestTheQueueCheckNeedsEvidence(t *testing.T) {
	instantDetaches := func(w *world) {
		w.vsphere.SetTaskFaults(func(r vspheresim.TaskRequest) (fault vspheresim.TaskFault) {
			if r.Op == "CnsDetachVolume" {
				fault.Delay = -operationTime
			}
			return fault
		})
	}
	losingTheSecondDisk := func(w *world) {
		w.vsphere.SetFaults(func(r volumestest.Request) volumestest.Fault {
			if holders, _ := w.Simulator.Holders(w.Free[1]); r.Op == "CnsDetachVolume" && len(holders) > 0 {
				w.must(w.vsphere.SetTracked(w.Free[1], false))
			}
			return volumestest.Fault{}
		})
	}
	for detail, arrange := range map[string]func(*world){"ended too soon": instantDetaches, "it needs failed": losingTheSecondDisk} {
		f := runChecks(t, "vsphere", setting{vsphere: vspheresim.Options{CNS: true}, arrange: arrange})["cns-queue"]
		if f.Status != NotChecked || !strings.Contains(f.Detail, detail) {
			t.Errorf("want %q, got %+v", detail, f)
		}
	}
}

func TestAnEndpointThatIgnoresDryRunGetsNoWrite(t *testing.T) {
	findings := runChecks(t, "ebs", setting{readOnly: true, edits: []edit{{from: "&DryRun=true", request: true}}})
	if f := findings["permission:ec2:DetachVolume"]; f.Status != NotChecked {
		t.Errorf("got %+v", f)
	}
}
