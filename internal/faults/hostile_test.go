package faults

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/volumes"
)

func TestFaultsAnEndlessOperationHangsNobody(t *testing.T) {
	for name, c := range clouds {
		if name == "memory" {
			continue // Only a busy guest holds up its operations.
		}
		for _, action := range []volumes.Action{volumes.ActionAttach, volumes.ActionDetach} {
			t.Run(name+"/"+string(action), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { outlastAnEndlessOperation(t, c, action) })
			})
		}
	}
}

func outlastAnEndlessOperation(t *testing.T, c cloud, action volumes.Action) {
	const operationTimeout = 30 * time.Minute // the default
	w := c(t, quietScenario, func(volumes.NodeID) operationFault { return operationFault{delay: 365 * day} })
	defer w.Close()
	node, volume := w.AddNode("node"), w.AddVolume("volume")
	client := newTestClient(t, w, nil)
	write := func(ctx context.Context) error {
		return errorOf(client.AttachOne(ctx, volumes.AttachRequest{Node: node, Volume: volume}))
	}
	if action == volumes.ActionDetach {
		if err := w.Attach(node, volume); err != nil {
			t.Fatal(err)
		}
		write = func(ctx context.Context) error {
			return errorOf(client.DetachOne(ctx, volumes.DetachRequest{Node: node, Volume: volume}))
		}
	}

	// A caller that comes back every minute joins the write, and adds nothing to it.
	start := time.Now()
	var early, late usage
	note := func(u *usage, withHeap bool) {
		// Reading a busy client's memory is safe in a bubble, but the race detector cannot tell.
		if raceDetector {
			u.note(nil, withHeap)
		} else {
			u.note(client, withHeap)
		}
	}
	for minute := 1; minute <= 25; minute++ {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		err := write(ctx)
		cancel()
		if !errors.Is(err, volumes.ErrUnconfirmed) || time.Since(start) != time.Duration(minute)*time.Minute {
			t.Fatalf("call %d ended after %v with %v", minute, time.Since(start), err)
		}
		if minute <= 5 {
			note(&early, minute == 5)
		} else {
			note(&late, minute == 25)
		}
	}
	if late.retained-early.retained > 1<<10 || late.heap-early.heap > heapNoise || late.goroutines > early.goroutines+2 {
		t.Errorf("usage grew from %+v to %+v", early, late)
	}

	err := write(t.Context())
	if took := time.Since(start); !errors.Is(err, volumes.ErrUnconfirmed) || took > operationTimeout+time.Second {
		t.Errorf("a call with no deadline ended after %v with %v", took, err)
	}
	traffic := w.Traffic()
	t.Logf("%d calls, %d of them writes", traffic.Calls, traffic.Writes)
	if traffic.Writes > 2 || traffic.Calls > int(operationTimeout/time.Second) {
		t.Errorf("too many calls: %+v", traffic)
	}
	if err := client.Shutdown(t.Context()); err != nil {
		t.Error(err)
	}
	if left := otherGoroutines(); len(left) > 0 {
		t.Errorf("goroutines are left: %s", left)
	}
}
