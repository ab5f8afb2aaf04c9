package gcepd

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/volumes"
)

func TestStateStaysBoundedUnderNodeChurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var d Driver
		const every = 5 * time.Minute
		for i := range int(7 * 24 * time.Hour / every) {
			node := nodeRef{zoneRef{fmt.Sprint("project-", i), "z-a"}, "node"}
			d.zonePages.put(node.zoneRef, 1)
			n := d.ledger.open(node)
			r, _, err := n.claim(mutation{action: volumes.ActionAttach}, "disk")
			if err != nil {
				t.Fatal(err)
			}
			n.sent(r, "") // Nobody will come back for it.
			n.release(r)
			d.ledger.close(node)
			if got := len(d.ledger.nodes); got == 0 || got > int(requestAge/every)+1 || len(d.zonePages.entries) > memoSize {
				t.Fatalf("after %d nodes, %d are remembered, and %d zones", i+1, got, len(d.zonePages.entries))
			}
			time.Sleep(every)
		}
	})
}

func TestRefusedRequestLeavesNothingBehind(t *testing.T) {
	var l ledger
	n := l.open(nodeRef{})
	r, _, err := n.claim(mutation{}, "disk")
	if err != nil {
		t.Fatal(err)
	}
	n.release(r)
	if l.close(nodeRef{}); len(l.nodes) != 0 {
		t.Errorf("the ledger still has %v", l.nodes)
	}
}
