package vsphere_test

import (
	"strings"
	"testing"

	"github.com/vmware/govmomi/vim25"

	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/providers/vsphere"
)

func TestNewRefusesNonsense(t *testing.T) {
	sim := newSim(t, vspheresim.Options{})
	client, _, err := sim.Connect()
	check(t, err)
	one := []vsphere.VCenter{{Client: client}}
	for want, test := range map[string]struct {
		vcenters []vsphere.VCenter
		opts     *vsphere.Options
	}{
		"no vCenter":               {},
		"vCenter 0: want a Client": {vcenters: []vsphere.VCenter{{}}},
		"vCenter 1: want a Client": {vcenters: []vsphere.VCenter{one[0], {Client: &vim25.Client{}}}},
		"given twice":              {vcenters: []vsphere.VCenter{one[0], one[0]}},
		"DisksPerController is 64": {one, &vsphere.Options{DisksPerController: 64}},
		"DisksPerController is -1": {one, &vsphere.Options{DisksPerController: -1}},
		"Scope.Folders":            {one, &vsphere.Options{Scope: vsphere.Scope{Folders: []string{""}}}},
	} {
		if _, err := vsphere.New(test.vcenters, test.opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want %q", err, want)
		}
	}
	if _, err := vsphere.New(one, nil); err != nil || sim.Traffic().Calls != 0 {
		t.Errorf("New made %d calls, with error %v", sim.Traffic().Calls, err)
	}
}
