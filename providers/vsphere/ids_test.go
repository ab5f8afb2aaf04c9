package vsphere

import (
	"errors"
	"strings"
	"testing"

	"github.com/vmware/govmomi/object"

	"github.com/attachkit/attachkit/volumes"
)

const someUUID = "420bcf8f-a2f2-d154-0011-223344556677"

// An empty key is an ID that is refused.
var nodeIDs = map[volumes.NodeID]volumes.NodeKey{
	someUUID:                 someUUID,
	"vsphere://" + someUUID:  someUUID,
	"vsphere:///" + someUUID: someUUID,

	"VSPHERE://420BCF8F-A2F2-D154-0011-223344556677":         someUUID,
	"420bcf8fa2f2d1540011223344556677":                       someUUID,
	"VMware-42 0b cf 8f a2 f2 d1 54-00 11 22 33 44 55 66 77": someUUID,

	"vsphere://": "", "node-1": "", "vm-42": "", someUUID + "0": "", volumes.NodeID(someUUID[1:]): "", "aws:///" + someUUID: "",
}

var volumeIDs = map[volumes.VolumeID]volumes.VolumeKey{
	"[ds] a/b.vmdk":              "[ds] a/b.vmdk",
	"[ds]a/b":                    "[ds] a/b.vmdk",
	"[folder/pod/ds]  /a//./b":   "[ds] a/b.vmdk",
	"[Data Store (1)] My VM/d 1": "[Data Store (1)] My VM/d 1.vmdk",
	"[ds] b.vmdk":                "[ds] b.vmdk",
	"[ds] a/[x] é&<.vmdk":        "[ds] a/[x] é&<.vmdk",

	"420BCF8F-A2F2-D154-0011-223344556677": someUUID,

	"a/b.vmdk": "", "[ds]": "", "[] a": "", "[ds a": "", "[pod/] a": "", "[ds] a/": "", "[ds] ../a": "", "[ds] a/../b": "",
	"[ds] a\nb": "", "[ds] \xff": "", "[[ds] a": "", "file:" + someUUID: "", volumes.VolumeID("[ds] " + strings.Repeat("a", 2000)): "",
}

func TestParseNode(t *testing.T) {
	for id, want := range nodeIDs {
		if got, err := new(Driver).ParseNode(id); got.Key != want || errors.Is(err, volumes.ErrInvalidID) != (want == "") {
			t.Errorf("%q gave %q with error %v, want %q", id, got.Key, err, want)
		}
	}
}

func TestParseVolume(t *testing.T) {
	for id, want := range volumeIDs {
		if got, err := new(Driver).ParseVolume("", id); got != want || errors.Is(err, volumes.ErrInvalidID) != (want == "") {
			t.Errorf("%q gave %q with error %v, want %q", id, got, err, want)
		}
	}
}

func FuzzParseNode(f *testing.F) {
	for id := range nodeIDs {
		f.Add(string(id))
	}
	d := new(Driver)
	f.Fuzz(func(t *testing.T, id string) {
		node, err := d.ParseNode(volumes.NodeID(id))
		if err != nil {
			return
		}
		key := string(node.Key)
		if again, err := d.ParseNode(volumes.NodeID(key)); err != nil || again != node || strings.Trim(key, "0123456789abcdef-") != "" {
			t.Fatalf("%q gave %q, and that %q with error %v", id, key, again.Key, err)
		}
		if swapBytes(swapBytes(key)) != key {
			t.Fatalf("%q does not swap back", key)
		}
	})
}

func FuzzParseVolume(f *testing.F) {
	for id := range volumeIDs {
		f.Add(string(id))
	}
	d := new(Driver)
	f.Fuzz(func(t *testing.T, id string) {
		key, err := d.ParseVolume("", volumes.VolumeID(id))
		if err != nil {
			return
		}
		if again, err := d.ParseVolume("", volumes.VolumeID(key)); err != nil || again != key {
			t.Fatalf("%q gave %q, and that %q with error %v", id, key, again, err)
		}
		if isUUID(string(key)) {
			return
		}
		var theirs object.DatastorePath
		if !theirs.FromString(string(key)) || theirs.Datastore != splitPath(key).datastore || theirs.String() != string(key) ||
			strings.Contains(theirs.Datastore, "/") || strings.Contains("/"+theirs.Path, "/../") || strings.Contains("/"+theirs.Path, "//") {
			t.Fatalf("%q gave %q, which govmomi reads as %#v", id, key, theirs)
		}
	})
}
