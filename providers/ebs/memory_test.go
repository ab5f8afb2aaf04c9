package ebs

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestAWeekOfChurnIsForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d Driver
		const keeper = "i-keeper"
		for n := range 7 * 24 * 6 {
			node, volumeID := fmt.Sprint("i-", n), fmt.Sprint("vol-", n)
			d.directory.record(node, nil)
			for _, id := range []string{node, keeper} {
				device, err := d.ledger.reserve(&instance{id: id}, volumeID, "")
				if err != nil {
					t.Fatal(err)
				}
				d.ledger.unreserve(id, device, true)
				d.ledger.recordWrite(id, volumeID, recentWrite{attached: true, shownBy: time.Now()})
			}
			time.Sleep(10 * time.Minute)
		}
		nodes, places := d.ledger.nodes, d.directory.entries
		if most := max(len(nodes.young)+len(nodes.old), len(places.young)+len(places.old)); most > 2*7 {
			t.Errorf("%d nodes are remembered", most)
		}
		if kept := nodes.find(keeper, time.Now()); len(kept.writes) > 2 || len(kept.slots) > len(candidates("")) {
			t.Errorf("a long-lived node has %d writes and %d slots", len(kept.writes), len(kept.slots))
		}
	})
}

func TestEveryVolumeMayUseEveryName(t *testing.T) {
	for n := range 100 {
		names := candidates(fmt.Sprint("vol-", n))
		slices.Sort(names)
		if len(slices.Compact(names)) != 127 || slices.ContainsFunc(names, func(name string) bool { return !isDataDevice(name) }) {
			t.Fatalf("got %v", names)
		}
	}
}
